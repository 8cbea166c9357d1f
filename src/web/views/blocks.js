// Content blocks as elements.

import { button, folded, h } from "./dom.js";
import { attachedImage, download } from "./files.js";
import { rendered } from "./markdown.js";

/** @param {unknown} text */
export function plain(text) {
  return h("div", { className: "plain", dir: "auto" }, String(text ?? ""));
}

/** @param {unknown} value */
export function json(value) {
  return h("pre", "", JSON.stringify(value, null, 2));
}

/**
 * The model's own text, since parsing and printing it again could change what the user approves.
 * @param {string | undefined} text
 */
export function callArguments(text) {
  return h("pre", "", String(text ?? ""));
}

/**
 * @param {Pick<Content, "blocks" | "html">} content
 * @param {boolean} open whether what can be folded starts unfolded
 */
export function blockElements({ blocks, html }, open = false) {
  return blocks.map((block) => blockElement(block, html.get(block.text ?? ""), open));
}

/**
 * @param {Block} block
 * @param {string | undefined} html
 * @param {boolean} open
 * @returns {HTMLElement}
 */
function blockElement(block, html, open) {
  const { attachment } = block;
  switch (block.type) {
    case "text":
      return html === undefined ? plain(block.text) : h("div", "markdown", rendered(html));
    case "reasoning":
      return folded("reasoning", ["Reasoning"], () => [plain(block.text)], open);
    case "tool-call": {
      const summary = [
        h("b", "", String(block.name)),
        h("code", "clipped", String(block.arguments).slice(0, 240)),
      ];
      return h(
        "div",
        "call",
        folded("", summary, () => [callArguments(block.arguments)], open),
      );
    }
    case "image":
      return attachment ? attachedImage(attachment) : unknownBlock(block);
    case "file": {
      const name = String(attachment?.name ?? "file");
      const save = () => download("attachment", { id: attachment?.attachmentId ?? "" }, name);
      return button(name, save, "clipped file");
    }
    default:
      return unknownBlock(block);
  }
}

/** @param {Block} block */
function unknownBlock(block) {
  return folded("aside", [String(block.type)], () => [json(block)]);
}
