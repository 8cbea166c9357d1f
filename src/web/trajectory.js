// Every event of a session, under its timeline and beside the token inspector.

import { blockElement, json } from "./blocks.js";
import { duration, find, folded, h, link, oncePerFrame, reporting } from "./dom.js";
import { explainEnding, explainFailure, explainRetry, messageOf, preview } from "./events.js";
import { Inspector } from "./inspector.js";
import { timeline } from "./timeline.js";

const PAGE_MESSAGES = 100;
const section = find("section", "trajectory");
const pane = find("div", "event-pane");
const list = find("ol", "events");
const earlier = find("button", "earlier-events");

export class Trajectory {
  /** @type {Map<number, HTMLLIElement>} */
  #rows = new Map();
  #painted = "";
  #closed = false;
  /** @type {number | undefined} */
  #selected;
  #mustReveal = false;
  /** @type {Inspector | undefined} */
  #inspector;
  repaint = oncePerFrame(() => this.#paint());

  /**
   * @param {import("./session.js").Session} session
   * @param {import("./figures.js").Figures} figures
   */
  constructor(session, figures) {
    this.session = session;
    this.figures = figures;
    earlier.onclick = reporting(() => session.loadEarlier(PAGE_MESSAGES));
    pane.onscroll = () => pane.scrollTop === 0 && !earlier.hidden && earlier.click();
  }

  close() {
    this.#closed = true;
    this.#inspector?.close();
    list.replaceChildren();
    find("div", "timeline").replaceChildren();
  }

  /** @param {number | undefined} seq */
  select(seq) {
    [this.#selected, this.#mustReveal] = [seq, true];
    this.repaint();
  }

  #paint() {
    if (this.#closed || section.hidden || !this.session.loaded) return;
    const { events, firstSeq, lastSeq } = this.session;
    const attempts = this.figures.attempts.filter(({ seq }) => seq >= firstSeq);
    const state = `${firstSeq} ${lastSeq} ${attempts.length}`;
    if (state !== this.#painted) {
      this.#painted = state;
      earlier.hidden = firstSeq === 0;
      find("div", "timeline").replaceChildren(
        ...timeline(events, attempts, (seq) => (location.hash = this.#link(seq))),
      );
      this.#addRows(events, attempts);
    }
    this.#showSelected();
  }

  /** @param {number} seq */
  #link(seq) {
    return link(this.session.id, { view: "trajectory", seq: `${seq}` });
  }

  /**
   * @param {LogEvent[]} events
   * @param {AttemptStats[]} attempts
   */
  #addRows(events, attempts) {
    const [fromEnd, firstBefore] = [pane.scrollHeight - pane.scrollTop, list.firstChild];
    const bySeq = new Map(events.map((event) => [event.seq, event]));
    // An attempt may end at a seq that holds only tokens, which history leaves out.
    for (const { seq, stepStartedAt, endMs, failure } of attempts) {
      if (!bySeq.has(seq) && seq <= this.session.lastSeq)
        bySeq.set(seq, {
          type: "assistant/attempt",
          seq,
          time: stepStartedAt + endMs,
          data: { failure },
        });
    }
    /** @type {Node | null} */
    let next = null;
    for (const event of [...bySeq.values()].sort((a, b) => b.seq - a.seq)) {
      /** @type {HTMLLIElement} */
      const row = this.#rows.get(event.seq) ?? list.insertBefore(this.#row(event), next);
      this.#rows.set(event.seq, row);
      next = row;
    }
    for (const { seq, deltas, endMs, failure } of attempts) {
      const row = this.#rows.get(seq);
      row?.querySelector(".inspect")?.replaceChildren(`${deltas} tokens, ${duration(endMs)}`);
      if (failure) row?.querySelector("summary .clipped")?.replaceChildren(explainFailure(failure));
    }
    if (firstBefore !== list.firstChild && (firstBefore || this.session.firstSeq > 0))
      pane.scrollTop = pane.scrollHeight - (firstBefore ? fromEnd : 0);
  }

  /** @param {LogEvent} event */
  #row(event) {
    const message = messageOf(event);
    const [kind, text] = message ? [message.role, preview(message.content)] : describe(event);
    const summary = [
      h("span", "seq", `${event.seq}`),
      h("span", `badge ${kind}`, kind === "event" ? event.type : kind),
      h("span", "clipped", text),
    ];
    const details = folded("grow", summary, () => [
      ...(message?.content.map(blockElement) ?? []),
      json(event),
    ]);
    const isAttempt = kind === "assistant" || event.type === "assistant/attempt";
    return h(
      "li",
      event.type === "turn/start" ? "turn" : "",
      details,
      isAttempt && h("a", { className: "inspect", href: this.#link(event.seq) }, "Tokens"),
    );
  }

  #showSelected() {
    const seq = this.#selected;
    const attempt = this.figures.attempts.find((attempt) => attempt.seq === seq);
    if (this.#inspector?.attempt.seq !== attempt?.seq) {
      this.#inspector?.close();
      this.#inspector = attempt && new Inspector(this.session.id, attempt);
    }
    if (!this.#mustReveal) return;
    list.querySelector(".selected")?.classList.remove("selected");
    const row = this.#rows.get(seq ?? -1);
    row?.classList.add("selected");
    row?.scrollIntoView({ block: "nearest" });
    this.#mustReveal = seq !== undefined && !row;
  }
}

/**
 * The kind and the gist of an event that is not a message.
 * @param {LogEvent} event
 */
function describe(event) {
  const { type, data } = event;
  if (type === "assistant/attempt") return ["failed", "An attempt that gave no answer"];
  if (type === "tool/call") return ["call", `${data?.name} ${data?.arguments}`.slice(0, 240)];
  if (type === "llm/retry") return ["event", explainRetry(event)];
  if (type === "request/notice") return ["event", `${data?.message}`];
  if (type === "turn/end") return ["event", explainEnding(data?.reason) || "Completed."];
  return ["event", JSON.stringify(data ?? null).slice(0, 240)];
}
