// The only place where HTML enters the page. It comes from the service's renderer, which lets no
// markup, script link or remote image through.

import { button, h } from "./dom.js";

/** @param {string} html */
export function rendered(html) {
  const { content: nodes } = h("template", { innerHTML: html });
  for (const anchor of nodes.querySelectorAll("a"))
    Object.assign(anchor, { target: "_blank", rel: "noopener noreferrer" });
  for (const code of nodes.querySelectorAll("pre")) addCopyButton(code);
  // These may scroll sideways, which must work by keyboard too.
  for (const wide of nodes.querySelectorAll("pre, table, math[display]"))
    wide.setAttribute("tabindex", "0");
  for (const box of nodes.querySelectorAll("input")) box.setAttribute("aria-label", "Done");
  for (const block of nodes.querySelectorAll("p, li")) block.setAttribute("dir", "auto");
  return nodes;
}

/** @param {HTMLPreElement} code */
function addCopyButton(code) {
  const language = code.firstElementChild?.className.replace("language-", "");
  const frame = h(
    "div",
    "code",
    h("div", "row", h("span", "grow", language), copyButton(code.textContent ?? "")),
  );
  code.replaceWith(frame);
  frame.append(code);
}

/** @param {string} text */
export function copyButton(text) {
  const copy = button(
    "Copy",
    async () => {
      if (!navigator.clipboard)
        throw new Error("The browser allows copying only over HTTPS or on localhost.");
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy"), 1500);
    },
    "quiet",
  );
  return copy;
}
