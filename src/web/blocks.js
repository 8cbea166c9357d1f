// Content blocks as elements.

import { folded, h } from "./dom.js";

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
  const source = `api/attachment?${new URLSearchParams({ id: attachment?.attachmentId ?? "" })}`;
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
    case "image": {
      const { width, height, name } = attachment ?? {};
      return h("img", {
        src: source,
        alt: name ?? "An attached image",
        loading: "lazy",
        ...(width && height ? { width, height } : {}),
      });
    }
    case "file":
      return h(
        "a",
        { href: source, download: attachment?.name ?? "file" },
        String(attachment?.name ?? "file"),
      );
    default:
      return folded("aside", [String(block.type)], () => [json(block)]);
  }
}
