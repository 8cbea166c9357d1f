// Brings elements into line with the state. What has not changed is left alone, so that it keeps its
// focus, its selection and whatever was typed into it.

import { areSame } from "../state/changes.js";

const FOCUSABLE = "a, button, input, select, textarea, summary, [tabindex]";

/** @type {WeakMap<Element, unknown[]>} */
const inputsOf = new WeakMap();
/** @type {WeakMap<Element, Map<unknown, HTMLElement>>} */
const partsOf = new WeakMap();

/**
 * Whether the element was last drawn from other inputs than these.
 * @param {Element} element
 * @param {unknown[]} inputs
 */
export function isOutdated(element, inputs) {
  const before = inputsOf.get(element);
  inputsOf.set(element, inputs);
  return !areSame(before, inputs);
}

/**
 * If the focus is within `old`, it goes to the same position in what replaces that.
 * @param {Element} old
 * @param {() => Element} replace
 */
function keepingFocus(old, replace) {
  const { activeElement } = document;
  const hasFocus = activeElement !== null && old.contains(activeElement);
  const position = hasFocus ? [...old.querySelectorAll(FOCUSABLE)].indexOf(activeElement) : -1;
  const fresh = replace();
  if (!hasFocus) return;
  const heir = fresh.querySelectorAll(FOCUSABLE)[position] ?? fresh;
  /** @type {HTMLElement} */ (heir).focus({ preventScroll: true });
}

/**
 * @param {Element} container
 * @param {unknown[]} inputs
 * @param {() => Child[]} build
 */
export function draw(container, inputs, build) {
  if (!isOutdated(container, inputs)) return;
  keepingFocus(container, () => {
    container.replaceChildren(...build().flatMap((child) => child || []));
    return container;
  });
}

/**
 * @param {Element} container
 * @param {Part[]} parts
 * @returns {HTMLElement[]} the element of each
 */
export function drawEach(container, parts) {
  const [before, now] = [partsOf.get(container), new Map()];
  for (const { key, inputs = [], build } of parts) {
    const old = before?.get(key);
    const element = old && !isOutdated(old, inputs) ? old : build();
    inputsOf.set(element, inputs);
    if (old && old !== element) keepingFocus(old, () => (old.replaceWith(element), element));
    now.set(key, element);
  }
  for (const [key, old] of before ?? []) {
    if (now.has(key)) continue;
    // Or else the next Tab would start from the top of the page.
    if (old.contains(document.activeElement))
      /** @type {HTMLElement | null} */ (container.closest("[tabindex]"))?.focus({
        preventScroll: true,
      });
    old.remove();
  }
  let next = container.firstElementChild;
  for (const element of now.values()) {
    if (element === next) next = element.nextElementSibling;
    else keepingFocus(element, () => container.insertBefore(element, next));
  }
  partsOf.set(container, now);
  return [...now.values()];
}

/** @param {Element} element @param {string} text */
export function drawText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {HTMLElement} element @param {unknown} isShown */
export function show(element, isShown) {
  if (element.hidden !== !isShown) element.hidden = !isShown;
  return Boolean(isShown);
}

/** @param {string} view */
export function showSection(view) {
  for (const each of document.querySelectorAll("main [data-view]")) {
    const [section, isShown] = [
      /** @type {HTMLElement} */ (each),
      each.getAttribute("data-view") === view,
    ];
    const isNew = isShown && section.hidden;
    show(section, isShown);
    // The link that led here may just have been hidden, and the focus with it.
    if (isNew && section.matches(".sheet")) section.focus();
  }
}
