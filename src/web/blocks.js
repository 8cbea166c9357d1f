// Content blocks as elements.

import { button, folded, h } from "./dom.js";
import { attachedImage, download } from "./files.js";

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
 * @param {Block} block
 * @returns {HTMLElement}
 */
export function blockElement(block) {
  const { attachment } = block;
  switch (block.type) {
    case "text":
      return plain(block.text);
    case "reasoning":
      return folded("reasoning", ["Reasoning"], () => [plain(block.text)]);
    case "tool-call": {
      const summary = [
        h("b", "", String(block.name)),
        h("code", "clipped", String(block.arguments).slice(0, 240)),
      ];
      return h(
        "div",
        "call",
        folded("", summary, () => [callArguments(block.arguments)]),
      );
    }
    case "image":
      return attachment ? attachedImage(attachment) : unknownBlock(block);
    case "file": {
      const name = String(attachment?.name ?? "file");
      return button(name, () =>
        download("attachment", { id: attachment?.attachmentId ?? "" }, name),
      );
    }
    default:
      return unknownBlock(block);
  }
}

/** @param {Block} block */
function unknownBlock(block) {
  return folded("aside", [String(block.type)], () => [json(block)]);
}
