// The answer in flight. A frame's work follows what it adds, not how long the answer has grown.

import { h, oneAtATime } from "./dom.js";
import { render } from "./markdown.js";

/** The browser lays a paragraph out again whenever it grows, so long ones are broken up. */
const PIECE_CHARS = 3000;

class GrowingText {
  element = h("div", "plain");
  #piece = new Text();
  #shown = 0;

  constructor() {
    this.element.append(h("div", { dir: "auto" }, this.#piece));
  }

  /** @param {string} text all of it so far */
  update(text) {
    this.#piece.appendData(text.slice(this.#shown));
    this.#shown = text.length;
    while (this.#piece.length > PIECE_CHARS) {
      const head = this.#piece.data.slice(0, PIECE_CHARS).replace(/[\ud800-\udbff]$/, "");
      const end = head.lastIndexOf("\n") + 1 || head.lastIndexOf(" ") + 1 || head.length;
      this.#piece = this.#piece.splitText(end);
      this.element.append(h("div", { dir: "auto" }, this.#piece));
    }
  }
}

/** Finished blocks as Markdown, and the growing one as plain text. */
class GrowingMarkdown {
  #tail = new GrowingText();
  element = h("div", "markdown", this.#tail.element);
  #text = "";
  #rendered = 0;

  /** @param {() => void} repaint */
  constructor(repaint) {
    /** @type {{nodes: DocumentFragment, length: number} | undefined} */
    this.ready = undefined;
    this.renderSoon = oneAtATime(async () => {
      if (this.ready) return;
      const [finished] = await render([this.#text.slice(this.#rendered)], true);
      if (finished.length === 0) return;
      this.ready = finished;
      repaint();
    });
  }

  /** @param {string} text all of it so far */
  update(text) {
    const hasNewLine = text.includes("\n", this.#text.length);
    this.#text = text;
    if (this.ready) {
      const tail = new GrowingText();
      this.#tail.element.replaceWith(this.ready.nodes, tail.element);
      [this.#tail, this.#rendered, this.ready] = [
        tail,
        this.#rendered + this.ready.length,
        undefined,
      ];
    }
    this.#tail.update(text.slice(this.#rendered));
    if (hasNewLine) this.renderSoon();
  }
}

export class LiveAnswer {
  element = h("article", "message assistant streaming");
  /** @type {Map<number, GrowingText | GrowingMarkdown>} */
  #blocks = new Map();
  /** @type {HTMLDetailsElement | undefined} */
  #openReasoning;

  /**
   * @param {import("./fold.js").Fold} fold
   * @param {() => void} repaint
   */
  constructor(fold, repaint) {
    this.fold = fold;
    this.repaint = repaint;
  }

  paint() {
    for (const [index, block] of this.fold.indexedBlocks()) {
      const view = this.#blocks.get(index) ?? this.#start(block);
      this.#blocks.set(index, view);
      view.update(block.text ?? block.arguments ?? "");
    }
  }

  /** @param {Block} block */
  #start({ type, name }) {
    // Reasoning is shown while it is all there is to see.
    if (this.#openReasoning) this.#openReasoning.open = false;
    const view = type === "text" ? new GrowingMarkdown(this.repaint) : new GrowingText();
    /** @param {string} className @param {string} label */
    const titled = (className, label) =>
      h(
        "details",
        { className, open: true },
        h("summary", "", label),
        h("div", "content", view.element),
      );
    this.#openReasoning = type === "reasoning" ? titled("reasoning", "Reasoning") : undefined;
    this.element.append(
      this.#openReasoning ??
        (type === "text" ? view.element : h("div", "call", titled("", name || "Tool call"))),
    );
    return view;
  }
}
