// Builds elements. Strings always become text nodes, so nothing that passes here can be markup.

import { attempt, once } from "../state/actions.js";
import { link } from "../state/place.js";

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
  return h("button", { type: "button", className, onclick: () => attempt(action) }, label);
}

/**
 * Makes a button one of a group in which a double click acts once.
 * @param {HTMLButtonElement} element
 * @param {string} group
 * @param {() => unknown} action
 */
export function actsOnce(element, group, action) {
  element.dataset.group = group;
  element.onclick = () => once(group, action);
  return element;
}

/**
 * @param {string} label
 * @param {string} group
 * @param {() => unknown} action
 */
export function onceButton(label, group, action, className = "") {
  return actsOnce(h("button", { type: "button", className }, label), group, action);
}

/**
 * A link to another place in the page.
 * @param {import("../state/place.js").Address} address
 * @param {string} className
 * @param {Child[]} children
 */
export function linkTo(address, className, ...children) {
  return h("a", { href: link(address), className }, ...children);
}

/**
 * @param {string} label
 * @param {[name: string, address: import("../state/place.js").Address, isCurrent: boolean][]} all
 */
export function tabs(label, all) {
  const links = all.map(([name, address, isCurrent]) =>
    h("a", { href: link(address), ariaCurrent: isCurrent ? "page" : null }, name),
  );
  return h("nav", { className: "tabs", ariaLabel: label }, ...links);
}

/**
 * A disclosure whose content is built when it is first opened.
 * @param {string} className
 * @param {Child[]} summary
 * @param {() => Child[]} content
 */
export function folded(className, summary, content, open = false) {
  const details = h("details", { className, open }, h("summary", "", ...summary));
  const fill = () => details.append(h("div", { className: "content", tabIndex: 0 }, ...content()));
  if (open) fill();
  else details.addEventListener("toggle", fill, { once: true });
  return details;
}

/** @param {string} text */
export function remark(text, isFailure = false) {
  return h("p", isFailure ? "remark failed" : "remark", text);
}
