// The contents of a session's events, which are read only when they come into view.

import { blocksIn, isAttempt, positionOf, textsIn } from "../log/events.js";
import { Fold } from "../log/fold.js";
import { mayPass } from "../service/errors.js";
import { call } from "../service/rpc.js";
import { changed, inUse } from "./changes.js";
import { Reading } from "./reading.js";

/** So many events on each side of those that are wanted are read with them. */
const MARGIN = 12;
/** A row that is drawn for less than this is only passing by. */
const SHOWN_FOR_MS = 120;
const MOST_KEPT = 2000;

export class Contents {
  /** @type {Map<number, Content>} */
  #bySeq = new Map();
  /**
   * These were read before a reconnection. They are shown until they have been read again.
   * @type {WeakSet<Content>}
   */
  #doubted = new WeakSet();
  /** @type {Set<number>} */
  #wanted = new Set();
  /**
   * These have code that is not highlighted yet.
   * @type {WeakSet<Content>}
   */
  #plain = new WeakSet();
  reading = new Reading(() => this.#readWanted());

  /** @param {string} sessionId @param {() => Brief[]} briefs */
  constructor(sessionId, briefs) {
    this.sessionId = sessionId;
    this.briefs = briefs;
  }

  /**
   * If it is not here yet, the page is drawn again when it is.
   * @param {number} seq
   */
  of(seq) {
    if (!this.#has(seq) && !this.#wanted.has(seq)) {
      this.#wanted.add(seq);
      // The rest of the view is asked for in the same frame.
      queueMicrotask(() => this.reading.again());
    }
    return this.#bySeq.get(seq);
  }

  /**
   * The same. Highlighting is slow, so it is done afterwards, and only for what is shown.
   * @param {number} seq
   */
  highlighted(seq) {
    const content = this.of(seq);
    if (content && this.#plain.has(content)) {
      inUse(`highlight ${this.sessionId} ${seq}`, () => {
        const timer = setTimeout(() => this.#highlight(seq), SHOWN_FOR_MS);
        return { close: () => clearTimeout(timer) };
      });
    }
    return content;
  }

  /** @param {number} seq */
  async #highlight(seq) {
    const content = this.#bySeq.get(seq);
    if (!content || !this.#plain.delete(content)) return;
    const better = { ...content, html: new Map(content.html) };
    await render([better], true).catch((error) => console.warn("dsh:", error));
    if (this.#bySeq.get(seq) === content) this.#bySeq.set(seq, better);
    changed();
  }

  doubt() {
    for (const content of this.#bySeq.values()) this.#doubted.add(content);
    this.#wanted.clear();
    this.reading.again();
  }

  /** @param {number} seq */
  #has(seq) {
    const content = this.#bySeq.get(seq);
    return content !== undefined && !this.#doubted.has(content);
  }

  /** The latest wish comes first: the reader may have scrolled past the others. */
  async #readWanted() {
    const [briefs, wanted] = [this.briefs(), [...this.#wanted].filter((seq) => !this.#has(seq))];
    const positions = wanted.map((seq) => positionOf(briefs, seq));
    const near = positions.filter(
      (at) => Math.abs(at - positions[positions.length - 1]) < 20 * MARGIN,
    );
    if (near.length > 0) {
      const [first, last] = [Math.min(...near) - MARGIN, Math.max(...near) + MARGIN];
      await this.read(briefs.slice(Math.max(0, first), last + 1));
    }
    this.#wanted.clear();
  }

  /** @param {Brief[]} briefs a run of them */
  async read(briefs, highlight = false) {
    const missing = briefs.filter(({ seq }) => !this.#has(seq));
    if (missing.length === 0) return;
    const items = await this.#history(missing[0].seq, missing[missing.length - 1].seq);
    const contents = await Promise.all(missing.map((it) => this.#content(it, items.get(it.seq))));
    await render(
      contents.filter((_, at) => isAttempt(missing[at])),
      highlight,
    );
    for (const content of contents) {
      const hasCode = [...content.html.values()].some((html) => html.includes('<code class="'));
      if (hasCode && !highlight) this.#plain.add(content);
      this.#bySeq.delete(content.event.seq);
      this.#bySeq.set(content.event.seq, content);
    }
    for (const seq of [...this.#bySeq.keys()].slice(0, -MOST_KEPT)) this.#bySeq.delete(seq);
  }

  /** @param {number} firstSeq @param {number} lastSeq */
  async #history(firstSeq, lastSeq) {
    /** @type {Map<number, Schemas["HistoryItem"]>} */
    const items = new Map();
    const { sessionId } = this;
    for (let [afterSeq, hasMore] = [firstSeq - 1, true]; hasMore;) {
      const page = await call("session.history", { sessionId, afterSeq, beforeSeq: lastSeq + 1 });
      for (const item of page.events) items.set(item.event.seq, item);
      [afterSeq, hasMore] = [page.lastSeq, page.hasMore];
    }
    return items;
  }

  /**
   * @param {Brief} brief
   * @param {Schemas["HistoryItem"] | undefined} item in the oldest formats, a failed attempt has none
   * @returns {Promise<Content>}
   */
  async #content({ type, seq, time, role }, item) {
    /** @type {LogEvent} */
    const event = item?.event ?? { type, seq, time };
    const message = role && (item?.message ?? event.data?.message ?? event.data);
    let blocks = blocksIn(type === "compaction/summary" ? event.data?.summary : message?.content);
    if (type === "assistant/attempt") {
      const replay = call("session.replay", { sessionId: this.sessionId, seq });
      blocks =
        (await replay.then(({ stream }) => new Fold(stream).blocks()).catch(unlessPassing)) ?? [];
    }
    return { event, blocks, model: message?.source?.model, html: new Map() };
  }
}

/**
 * One event that cannot be shown in full must not hide those around it.
 * @param {unknown} error
 */
function unlessPassing(error) {
  if (mayPass(error)) throw error;
  console.warn("dsh:", error);
  return undefined;
}

/** @param {Content[]} answers @param {boolean} highlight */
async function render(answers, highlight) {
  const pieces = answers.flatMap(({ blocks, html }) =>
    textsIn(blocks).map((text) => ({ text, html })),
  );
  if (pieces.length === 0) return;
  const texts = pieces.map(({ text }) => text);
  const rendered = await call("markdown.render", { texts, highlight }).catch(unlessPassing);
  rendered?.documents.forEach(({ html }, at) => pieces[at].html.set(texts[at], html));
}
