// Builds elements. Strings always become text nodes, so nothing that passes here can be markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} properties or else a class name
 * @param {Child[]} children
 */
export function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...children.map((child) => child || ""));
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children.map((child) => child || ""));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} id
 */
export function find(tag, id) {
  const element = document.querySelector(`${tag}#${id}`);
  if (!element) throw new Error(`the page has no ${tag}#${id}`);
  return /** @type {HTMLElementTagNameMap[Tag]} */ (element);
}

/**
 * A button whose failure is shown to the user.
 * @param {string} label
 * @param {() => unknown} action
 */
export function button(label, action, className = "") {
  return h("button", { type: "button", className, onclick: reporting(action) }, label);
}

/** @param {() => unknown} action */
export function reporting(action) {
  return async () => {
    try {
      await action();
    } catch (error) {
      notify(error instanceof Error ? error.message : String(error), "error");
    }
  };
}

/**
 * @param {string} text
 * @param {"error" | "info"} kind
 * @param {Child[]} actions
 */
export function notify(text, kind, ...actions) {
  const notice = h(
    "div",
    `notice ${kind}`,
    h("span", "grow", text),
    ...actions,
    button("Close", () => {}),
  );
  notice.onclick = ({ target }) => target instanceof HTMLButtonElement && notice.remove();
  find("div", "notices").append(notice);
  if (kind === "info") setTimeout(() => notice.remove(), 6000);
}

/**
 * A function that runs `paint` in the next animation frame, however often it is called.
 * @param {() => void} paint
 */
export function oncePerFrame(paint) {
  let due = false;
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(() => {
      due = false;
      paint();
    });
  };
}

/**
 * A function that runs `work` now, or once more after the run that is under way and a pause.
 * @param {() => Promise<unknown>} work
 */
export function oneAtATime(work, pauseMs = 150) {
  let [running, again] = [false, false];
  return async () => {
    again = true;
    if (running) return;
    running = true;
    while (again) {
      again = false;
      await work().catch((error) => console.warn("dsh:", error));
      await new Promise((resume) => setTimeout(resume, pauseMs));
    }
    running = false;
  };
}

/**
 * A disclosure whose content is built when it is first opened.
 * @param {string} className
 * @param {Child[]} summary
 * @param {() => Child[]} content
 */
export function folded(className, summary, content) {
  const details = h("details", className, h("summary", "", ...summary));
  details.addEventListener("toggle", () => details.append(h("div", "content", ...content())), {
    once: true,
  });
  return details;
}

/**
 * Shows a dialog, and resolves to whether it was confirmed.
 * @param {HTMLDialogElement} dialog
 * @returns {Promise<boolean>}
 */
export function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** @param {number | null} ms */
export function duration(ms) {
  if (ms === null || !Number.isFinite(ms)) return "–";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${Math.round(ms / 3_600_000)} h`;
}

/**
 * The address of a view of a session.
 * @param {string} session
 * @param {Record<string, string>} [rest]
 */
export function link(session, rest) {
  return `#${new URLSearchParams({ session, ...rest })}`;
}
