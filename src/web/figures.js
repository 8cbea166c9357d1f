// A session's figures and its list of attempts. Finished turns are counted once.

import { duration, find, h, oneAtATime } from "./dom.js";
import { call } from "./rpc.js";

const line = find("p", "figures");
const counts = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export class Figures {
  /** @type {AttemptStats[]} */
  attempts = [];
  /** @type {{nextSeq: number, totals: Record<string, number>, attempts: AttemptStats[]}} */
  #settled = { nextSeq: 0, totals: {}, attempts: [] };
  #closed = false;

  /**
   * @param {import("./session.js").Session} session
   * @param {() => void} onChange
   */
  constructor(session, onChange) {
    this.refresh = oneAtATime(async () => {
      const { lastSeq, attempts, ...added } = await call("session.stats", {
        sessionId: session.id,
        fromSeq: this.#settled.nextSeq,
      });
      if (this.#closed) return;
      const totals = { ...this.#settled.totals };
      for (const [name, value] of Object.entries(added)) {
        if (typeof value === "number") totals[name] = value + (totals[name] ?? 0);
      }
      this.attempts = [...this.#settled.attempts, ...attempts];
      if (session.events.findLast(({ seq }) => seq === lastSeq)?.type === "turn/end") {
        this.#settled = { nextSeq: lastSeq + 1, totals, attempts: this.attempts };
      }
      line.replaceChildren(
        ...(totals.steps > 0 ? describe(totals).map((figure) => h("span", "", figure)) : []),
      );
      onChange();
    });
  }

  close() {
    this.#closed = true;
    line.replaceChildren();
  }
}

/** @param {Record<string, number>} totals */
function describe(totals) {
  const prompt = totals.inputTokens + totals.cacheReadTokens + totals.cacheWriteTokens;
  /** @param {number} count @param {string} noun */
  const several = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  return [
    `${several(totals.turns, "turn")}, ${several(totals.steps, "step")}`,
    `model ${duration(totals.llmMs)}`,
    `first token ${duration(totals.ttftMs / totals.ttftSteps)}`,
    `first text ${duration(totals.firstTextMs / totals.firstTextSteps)}`,
    totals.decodeMs > 0 && `${Math.round((1000 * totals.decodeTokens) / totals.decodeMs)} tokens/s`,
    prompt + totals.outputTokens > 0 &&
      `${counts.format(prompt)} in, ${counts.format(totals.outputTokens)} out`,
    prompt > 0 && `cache hits ${Math.round((100 * totals.cacheReadTokens) / prompt)}%`,
  ].filter(Boolean);
}
