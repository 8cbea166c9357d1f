// The answer in flight. A frame's work follows what it adds, not how long the answer has grown.

import { call } from "../service/rpc.js";
import { Reading } from "../state/reading.js";
import { h } from "./dom.js";
import { rendered } from "./markdown.js";

/** The browser lays a paragraph out again whenever it grows, so long ones are broken up. */
const PIECE_CHARS = 3000;
const RENDER_PAUSE_MS = 150;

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
  #renderedChars = 0;
  /** @type {Schemas["Rendered"] | undefined} */
  #ready;
  #reading = new Reading(
    () => this.#render(),
    () => RENDER_PAUSE_MS,
  );

  async #render() {
    if (this.#ready || !this.element.isConnected) return;
    const texts = [this.#text.slice(this.#renderedChars)];
    const [finished] = (await call("markdown.render", { texts, partial: true })).documents;
    if (finished.length > 0) this.#ready = finished;
  }

  /** @param {string} text all of it so far */
  update(text) {
    const hasNewLine = text.includes("\n", this.#text.length);
    this.#text = text;
    if (this.#ready) {
      const tail = new GrowingText();
      this.#tail.element.replaceWith(rendered(this.#ready.html), tail.element);
      this.#renderedChars += this.#ready.length;
      [this.#tail, this.#ready] = [tail, undefined];
    }
    this.#tail.update(text.slice(this.#renderedChars));
    if (hasNewLine) this.#reading.again();
  }
}

/** @type {WeakMap<import("../log/fold.js").Fold, LiveAnswer>} */
const answers = new WeakMap();

/**
 * @param {HTMLElement} container
 * @param {import("../log/fold.js").Fold | undefined} fold
 */
export function drawLive(container, fold) {
  const answer = fold && (answers.get(fold) ?? new LiveAnswer(fold));
  if (container.firstElementChild !== (answer?.element ?? null))
    container.replaceChildren(answer?.element ?? "");
  if (!answer) return;
  answers.set(answer.fold, answer);
  answer.paint();
}

class LiveAnswer {
  element = h("article", "message assistant streaming");
  /** @type {Map<number, GrowingText | GrowingMarkdown>} */
  #blocks = new Map();
  /** @type {HTMLDetailsElement | undefined} */
  #openReasoning;

  /** @param {import("../log/fold.js").Fold} fold */
  constructor(fold) {
    this.fold = fold;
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
    const view = type === "text" ? new GrowingMarkdown() : new GrowingText();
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
