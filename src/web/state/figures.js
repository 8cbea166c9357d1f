// A session's totals and its list of attempts. A finished step is counted once.

import { call } from "../service/rpc.js";
import { Reading } from "./reading.js";

/** @typedef {{totals: Record<string, number>, attempts: AttemptStats[]}} Counted */

/** @type {Counted} */
const NOTHING = { totals: {}, attempts: [] };

/**
 * @param {Counted} earlier
 * @param {Values["session.stats"]} later
 * @returns {Counted}
 */
function sum(earlier, { attempts, ...added }) {
  const totals = { ...earlier.totals };
  for (const [name, value] of Object.entries(added)) {
    if (typeof value === "number") totals[name] = value + (totals[name] ?? 0);
  }
  return { totals, attempts: [...earlier.attempts, ...attempts] };
}

export class Figures {
  counted = NOTHING;
  /** The last event that they cover. */
  lastSeq = -1;
  #finished = { nextSeq: 0, counted: NOTHING };
  /** @type {Brief[]} */
  #briefs = [];
  #mustRestart = false;
  reading = new Reading(
    () => this.#read(),
    () => 50,
  );

  /** @param {string} sessionId */
  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  /** @param {Brief[]} briefs @param {boolean} isAnew they may differ from those before */
  cover(briefs, isAnew) {
    this.#briefs = briefs;
    this.#mustRestart ||= isAnew;
    this.reading.again();
  }

  async #read() {
    if (this.#mustRestart) this.#finished = { nextSeq: 0, counted: NOTHING };
    this.#mustRestart = false;
    const { sessionId } = this;
    const { nextSeq: fromSeq, counted: earlier } = this.#finished;
    const nextSeq = this.#briefs.findLast(({ type }) => type === "step/start")?.seq ?? 0;
    const [finished, open] = await Promise.all([
      nextSeq > fromSeq && call("session.stats", { sessionId, fromSeq, beforeSeq: nextSeq }),
      call("session.stats", { sessionId, fromSeq: nextSeq }),
    ]);
    if (finished) this.#finished = { nextSeq, counted: sum(earlier, finished) };
    this.counted = sum(this.#finished.counted, open);
    this.lastSeq = open.lastSeq;
  }
}
