// One open session: the events loaded so far and the answer in flight, kept in step with the service.

import { eventOf } from "./events.js";
import { Fold } from "./fold.js";
import { call } from "./rpc.js";

const PAGE_MESSAGES = 30;

export class Session {
  /** @type {LogEvent[]} */
  events = [];
  /** The seqs that `events` covers. */
  firstSeq = 0;
  lastSeq = -1;
  loaded = false;
  running = false;
  /** @type {{attemptId: string, fold: Fold} | undefined} */
  live;
  /** @type {Waiting} */
  waiting = { calls: [], prompts: [] };
  /**
   * Prompts sent from this page that the log does not show yet, by rpcId.
   * @type {Map<string, HTMLElement>}
   */
  unsent = new Map();
  /** @type {Promise<void> | undefined} */
  #loadingEarlier;
  /** Frames are ignored from a gap until the next snapshot. */
  #inStep = false;

  /**
   * @param {string} id
   * @param {Pick<import("./socket.js").Socket, "send">} socket
   * @param {{onChange(): void, onEvent(event: LogEvent): void, onTrouble(message: string): void}} listener
   */
  constructor(id, socket, listener) {
    this.id = id;
    this.socket = socket;
    this.listener = listener;
  }

  async load() {
    const page = await call("session.history", { sessionId: this.id, maxMessages: PAGE_MESSAGES });
    this.events = page.events.map(eventOf);
    [this.firstSeq, this.lastSeq, this.loaded] = [page.firstSeq, page.lastSeq, true];
  }

  loadEarlier(maxMessages = PAGE_MESSAGES) {
    const load = async () => {
      const page = await call("session.history", {
        sessionId: this.id,
        beforeSeq: this.firstSeq,
        maxMessages,
      });
      this.events = [...page.events.map(eventOf), ...this.events];
      this.firstSeq = page.firstSeq;
      this.listener.onChange();
    };
    return (this.#loadingEarlier ??= load().finally(() => (this.#loadingEarlier = undefined)));
  }

  /** Asks for everything after what we hold. It is also how every kind of gap is healed. */
  subscribe() {
    this.#inStep = false;
    if (!this.loaded) return;
    this.socket.send({
      type: "subscribe",
      sessionId: this.id,
      afterSeq: this.lastSeq,
      packed: true,
      streams: false,
    });
  }

  close() {
    this.socket.send({ type: "unsubscribe", sessionId: this.id });
  }

  /**
   * Throws, having changed nothing, if the frame is malformed.
   * @param {Frame} frame
   */
  take(frame) {
    if (frame.type === "session/event") this.#takeEvent(eventOf(frame));
    else if (frame.type === "assistant/stream") this.#takeLive(frame.frame);
    else if (frame.type === "session/waiting") this.#setWaiting(frame.waiting);
    else if (frame.type === "stream/error") this.listener.onTrouble(frame.error.message);
    else if (frame.type === "session/subscribed") {
      const attempt = frame.activeAttempt;
      const live = attempt
        ? { attemptId: attempt.attemptId, fold: new Fold(attempt.stream) }
        : undefined;
      this.#setWaiting(frame.waiting);
      [this.live, this.lastSeq, this.running, this.#inStep] = [
        live,
        frame.lastSeq,
        frame.running,
        true,
      ];
    }
    this.listener.onChange();
  }

  /** @param {Waiting} waiting */
  #setWaiting({ calls, prompts }) {
    this.waiting = { calls: [...calls], prompts: [...prompts] };
  }

  /** @param {LogEvent} event */
  #takeEvent(event) {
    if (!Number.isInteger(event.seq) || typeof event.type !== "string")
      throw new TypeError("not an event");
    if (event.seq <= this.lastSeq) return;
    // While catching up, the seqs of events that hold only tokens are skipped.
    if (this.#inStep && event.seq > this.lastSeq + 1) return this.subscribe();
    this.events.push(event);
    this.lastSeq = event.seq;
    if (event.type === "assistant/message" || event.type === "assistant/attempt")
      this.live = undefined;
    if (event.type === "turn/start" || event.type === "turn/end")
      this.running = event.type === "turn/start";
    this.listener.onEvent(event);
  }

  /** @param {LiveFrame} frame */
  #takeLive(frame) {
    if (!this.#inStep) return;
    if (frame.type === "start") {
      this.live = { attemptId: frame.attemptId, fold: new Fold() };
    } else if (frame.type === "end") {
      if (frame.outcome.kind === "abandoned")
        this.listener.onTrouble("The answer could not be saved. The server's disk may be full.");
      this.live = undefined;
    } else if (
      frame.type === "chunks" &&
      this.live?.attemptId === frame.attemptId &&
      this.live.fold.count === frame.index
    ) {
      this.live.fold.add(frame.stream);
    } else {
      this.subscribe();
    }
  }
}
