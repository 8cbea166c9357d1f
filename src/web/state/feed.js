// What the socket says of one session: how far its log goes, what it waits on, and its live answers.

import { Fold } from "../log/fold.js";
import { mux } from "./connection.js";

/**
 * @typedef {object} LiveAttempt
 * @property {string} attemptId
 * @property {Fold} fold
 * @property {number} afterSeq the last event before it
 * @property {number} endSeq by this event the log has settled it
 */

export class Feed {
  lastSeq = -1;
  /** @type {Waiting} */
  waiting = { calls: [], prompts: [] };
  /** @type {LiveAttempt[]} */
  attempts = [];
  /** The service could not write an answer. */
  isUnsaved = false;
  /** Frames are ignored from a gap until the next snapshot. */
  #isInStep = false;

  /** @param {string} sessionId */
  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  /** Asks for a new snapshot, which is how every kind of gap is healed. */
  subscribe() {
    this.#isInStep = false;
    mux.send({ type: "subscribe", sessionId: this.sessionId, packed: true, streams: false });
  }

  close() {
    mux.send({ type: "unsubscribe", sessionId: this.sessionId });
  }

  /**
   * Throws, having changed nothing, if the frame is malformed.
   * @param {Frame} frame
   */
  take(frame) {
    if (frame.type === "session/subscribed") this.#takeSnapshot(frame);
    else if (!this.#isInStep) return;
    else if (frame.type === "session/event") this.#takeEvent(frame.event);
    else if (frame.type === "assistant/stream") this.#takeLive(frame.frame);
    else if (frame.type === "session/waiting") this.#setWaiting(frame.waiting);
  }

  /** @param {Waiting} waiting */
  #setWaiting({ calls, prompts }) {
    this.waiting = { calls: [...calls], prompts: [...prompts] };
  }

  #settle() {
    for (const attempt of this.attempts) attempt.endSeq = Math.min(attempt.endSeq, this.lastSeq);
  }

  /** @param {string} attemptId @param {Fold} fold */
  #start(attemptId, fold) {
    const same = this.attempts.find((attempt) => attempt.attemptId === attemptId);
    this.attempts = this.attempts.filter((attempt) => attempt !== same);
    this.#settle();
    this.attempts.push({
      attemptId,
      fold,
      afterSeq: same?.afterSeq ?? this.lastSeq,
      endSeq: Infinity,
    });
  }

  /** @param {Schemas["Subscribed"]} snapshot */
  #takeSnapshot({ activeAttempt, lastSeq, waiting }) {
    const fold = new Fold(activeAttempt?.stream);
    this.#setWaiting(waiting);
    [this.lastSeq, this.#isInStep] = [lastSeq, true];
    if (activeAttempt) this.#start(activeAttempt.attemptId, fold);
    else this.#settle();
  }

  /** @param {LogEvent} event */
  #takeEvent({ seq, type }) {
    if (!Number.isInteger(seq) || typeof type !== "string") throw new TypeError("not an event");
    if (seq <= this.lastSeq) return;
    if (seq > this.lastSeq + 1) return this.subscribe();
    [this.lastSeq, this.isUnsaved] = [seq, false];
    if (type === "assistant/message" || type === "assistant/attempt") this.#settle();
  }

  /** @param {LiveFrame} frame */
  #takeLive(frame) {
    const live = this.attempts.at(-1);
    if (frame.type === "start") this.#start(frame.attemptId, new Fold());
    else if (frame.type === "end") {
      this.isUnsaved = frame.outcome.kind === "abandoned";
      if (frame.outcome.kind === "committed" && frame.outcome.seq > this.lastSeq) this.subscribe();
      else this.#settle();
    } else if (
      frame.type === "chunks" &&
      live?.attemptId === frame.attemptId &&
      live.fold.count === frame.index
    )
      live.fold.add(frame.stream);
    else this.subscribe();
  }
}
