// The only place where HTML enters the page. It comes from the service's renderer, which lets no
// markup, script link or remote image through.

import { button, h } from "./dom.js";
import { call } from "./rpc.js";

/**
 * @param {string[]} texts
 * @param {boolean} partial leave out each text's last block, which is still growing
 * @returns {Promise<{nodes: DocumentFragment, length: number}[]>}
 */
export async function render(texts, partial) {
  if (texts.length === 0) return [];
  const { documents } = await call("markdown.render", { texts, partial });
  return documents.map(({ html, length }) => {
    const { content: nodes } = h("template", { innerHTML: html });
    for (const anchor of nodes.querySelectorAll("a"))
      Object.assign(anchor, { target: "_blank", rel: "noopener noreferrer" });
    for (const code of nodes.querySelectorAll("pre")) addCopyButton(code);
    return { nodes, length };
  });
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
