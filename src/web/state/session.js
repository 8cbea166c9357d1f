// One session as the service has it. Nothing here is patched by hand: the sockets say that something
// has changed, and it is read. After a reconnection all of it is read again.

import { itemAt } from "../log/events.js";
import { ServiceError, codeOf } from "../service/errors.js";
import { call } from "../service/rpc.js";
import { Asked } from "./asked.js";
import { changed, inUse, memo } from "./changes.js";
import { connection, followers } from "./connection.js";
import { Contents } from "./contents.js";
import { Feed } from "./feed.js";
import { Figures } from "./figures.js";
import { Reading } from "./reading.js";

/** The contents of so many new events are read before they are shown, so that nothing flickers. */
const READ_AHEAD = 40;

/** @param {string} id */
export function sessionOf(id) {
  return inUse(`session ${id}`, () => new Session(id)).follow();
}

/**
 * @param {string} sessionId
 * @param {number} afterSeq
 */
export async function briefsAfter(sessionId, afterSeq) {
  const pages = [await call("session.briefs", { sessionId, afterSeq })];
  while (pages[0].hasMore)
    pages.unshift(await call("session.briefs", { sessionId, afterSeq: pages[0].lastSeq }));
  return { lastSeq: pages[0].lastSeq, briefs: pages.reverse().flatMap(({ briefs }) => briefs) };
}

/**
 * In the oldest formats a failed attempt is only its tokens, so the figures are all that show it.
 * @param {Brief[]} briefs
 * @param {AttemptStats[]} attempts
 * @param {number} lastSeq
 * @returns {Brief[]}
 */
function withLooseAttempts(briefs, attempts, lastSeq) {
  const loose = attempts
    .filter(({ seq }) => seq <= lastSeq && !itemAt(briefs, seq))
    .map(({ seq, stepStartedAt, endMs }) => ({
      type: "assistant/attempt",
      seq,
      time: stepStartedAt + endMs,
    }));
  return loose.length > 0 ? [...briefs, ...loose].sort((a, b) => a.seq - b.seq) : briefs;
}

export class Session {
  /** @type {{briefs: Brief[], lastSeq: number} | undefined} */
  #log;
  #epoch = NaN;
  /** Counts the times that all must be read anew. `#log` was read for `#logRestarts`. */
  #restarts = 0;
  #logRestarts = 0;
  /**
   * Why the subscription ended.
   * @type {ServiceError | undefined}
   */
  #ending;
  #reading = new Reading(() => this.#readLog());
  #withLooseAttempts = memo(withLooseAttempts);

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    this.feed = new Feed(id);
    this.figures = new Figures(id);
    this.contents = new Contents(id, () => this.briefs);
    this.details = new Asked(() => call("session.get", { sessionId: id }));
    followers.set(id, this);
  }

  close() {
    followers.delete(this.id);
    for (const part of [this.feed, ...this.#readings()]) part.close();
  }

  #readings() {
    return [this.#reading, this.details, this.contents.reading, this.figures.reading];
  }

  get error() {
    return this.#ending ?? this.#readings().find(({ error }) => error)?.error;
  }

  get isGone() {
    return codeOf(this.error) === "session-not-found";
  }

  get isLoaded() {
    return this.#log !== undefined;
  }

  get isRunning() {
    return !this.isGone && (this.details.value?.running ?? false);
  }

  /**
   * One for each event.
   * @returns {Brief[]}
   */
  get briefs() {
    if (!this.#log) return [];
    return this.#withLooseAttempts(this.#log.briefs, this.attempts, this.#log.lastSeq);
  }

  get attempts() {
    return this.figures.counted.attempts;
  }

  /** The answer in flight. It stays until the event that takes its place can be shown. */
  get live() {
    const shown = this.#log?.lastSeq ?? -Infinity;
    return this.feed.attempts.find(({ afterSeq, endSeq }) => afterSeq <= shown && shown < endSeq);
  }

  follow() {
    if (connection.status !== "connecting" && this.#epoch !== connection.epoch) this.#restart();
    return this;
  }

  #restart() {
    [this.#epoch, this.#ending] = [connection.epoch, undefined];
    this.#restarts += 1;
    this.feed.subscribe();
    this.details.again();
    this.#reading.again();
  }

  /** @param {Frame} frame of the list's socket */
  hear({ type }) {
    if (type === "host/session-added") this.#restart();
    else if (type !== "host/session-waiting") this.details.again();
  }

  /** @param {Frame} frame of its subscription */
  take(frame) {
    if (frame.type === "session/removed")
      this.#ending = new ServiceError({ code: "session-not-found", message: "It was deleted." });
    else if (frame.type !== "stream/error") this.feed.take(frame);
    // A sync has replaced some of its events.
    else if (frame.error.code === "conflict") this.#restart();
    else this.#ending = new ServiceError(frame.error);
    if (frame.type === "session/event" || frame.type === "session/subscribed")
      this.#reading.again();
    changed();
  }

  async #readLog() {
    const restarts = this.#restarts;
    const known = restarts === this.#logRestarts ? this.#log : undefined;
    if (known && known.lastSeq >= this.feed.lastSeq) return;
    const { briefs, lastSeq } = await briefsAfter(this.id, known?.lastSeq ?? -1);
    if (!known) this.contents.doubt();
    if (this.#log) await this.contents.read(briefs.slice(-READ_AHEAD), known !== undefined);
    this.#log = { briefs: [...(known?.briefs ?? []), ...briefs], lastSeq };
    this.#logRestarts = restarts;
    this.feed.attempts = this.feed.attempts.filter(({ endSeq }) => endSeq > lastSeq);
    this.figures.cover(this.#log.briefs, !known);
  }
}
