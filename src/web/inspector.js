// One attempt, token by token: where each begins, how long it was waited for, and a replay.

import { STALL_MS, chart } from "./chart.js";
import { button, duration, find, h, link, reporting } from "./dom.js";
import { explainFailure } from "./events.js";
import { deltaKind, expand } from "./fold.js";
import { call } from "./rpc.js";

/** @typedef {import("./chart.js").Token} Token */

/** The waits, in milliseconds, from which each darker shade is used. */
const SHADES = [0, 15, 50, 150, STALL_MS];
/** Only this many tokens have elements at a time; the scrubber moves the window. */
const WINDOW = 6000;
const SPEEDS = [0.25, 0.5, 1, 2, 4, 16];

const panel = find("aside", "inspector");

/**
 * @param {StreamRecord[]} stream
 * @returns {Token[]} timed from the first chunk. A clock that steps back counts as no wait.
 */
function tokensOf(stream) {
  const chunks = expand(stream);
  let [previous, at] = [chunks[0]?.time, 0];
  return chunks.flatMap(({ time, chunk }) => {
    const kind = deltaKind(chunk);
    if (!kind) return [];
    const wait = Math.max(0, time - previous);
    [previous, at] = [time, at + wait];
    return [{ text: chunk.text ?? chunk.argumentsDelta ?? "", kind, index: chunk.index, at, wait }];
  });
}

export class Inspector {
  /** @type {Token[]} */
  #tokens = [];
  /** @type {HTMLElement[]} */
  #spans = [];
  #windowStart = -1;
  /** How many tokens have arrived at the replay's position. */
  #arrived = 0;
  #position = 0;
  #frame = 0;
  #closed = false;
  #text = h("div", { className: "tokens", tabIndex: 0 });
  #readout = h("span", "remark readout");
  #scrubber = h("input", { type: "range", min: "0", className: "grow", ariaLabel: "Position" });
  #speed = h(
    "select",
    { ariaLabel: "Speed" },
    ...SPEEDS.map((speed) =>
      h("option", { value: `${speed}`, selected: speed === 1 }, `${speed}×`),
    ),
  );
  #play = button("Play", () => (this.#frame ? this.#pause() : this.#start()), "primary");
  /** @type {(ms: number) => void} */
  #moveCursor = () => {};

  /**
   * @param {string} sessionId
   * @param {AttemptStats} attempt
   */
  constructor(sessionId, attempt) {
    this.attempt = attempt;
    const { turn, step, outcome, failure, deltas, firstDeltaMs, firstTextMs, endMs, seq } = attempt;
    const close = h(
      "a",
      { className: "button quiet", href: link(sessionId, { view: "trajectory" }) },
      "Close",
    );
    const firstText =
      typeof firstTextMs === "number" ? `first text ${duration(firstTextMs)}` : "no text";
    const times = `${deltas} tokens · first after ${duration(firstDeltaMs ?? null)} · ${firstText} · end ${duration(endMs)}`;
    panel.replaceChildren(
      h("div", "row", h("h2", "grow", `Turn ${turn}, step ${step}: ${outcome}`), close),
      h("p", "remark", times),
    );
    if (failure) panel.append(h("p", "remark failed", explainFailure(failure)));
    panel.hidden = false;
    reporting(async () => this.#show((await call("session.replay", { sessionId, seq })).stream))();
  }

  close() {
    this.#closed = panel.hidden = true;
    this.#pause();
  }

  /** @param {StreamRecord[]} stream */
  #show(stream) {
    this.#tokens = tokensOf(stream);
    if (this.#closed || this.#tokens.length === 0) return;
    const plot = chart(this.#tokens);
    this.#moveCursor = plot.moveCursor;
    this.#scrubber.max = `${this.#end()}`;
    this.#scrubber.oninput = () => this.#seek(this.#scrubber.valueAsNumber);
    const shades = SHADES.map((ms, shade) =>
      h("span", `shade${shade}`, shade === 0 ? `under ${SHADES[1]} ms` : `${ms}+`),
    );
    const controls = h("div", "row", this.#play, this.#speed, this.#scrubber, this.#readout);
    panel.append(
      plot.element,
      controls,
      h("p", "legend remark", "Wait before each token:", ...shades),
      this.#text,
    );
    this.#seek(this.#end());
    this.#text.scrollTop = 0;
  }

  #end() {
    return this.#tokens.at(-1)?.at ?? 0;
  }

  #start() {
    if (this.#position >= this.#end()) this.#position = 0;
    this.#play.textContent = "Pause";
    let last = performance.now();
    const advance = () => {
      const now = performance.now();
      this.#seek(Math.min(this.#end(), this.#position + (now - last) * Number(this.#speed.value)));
      last = now;
      if (this.#position < this.#end()) this.#frame = requestAnimationFrame(advance);
      else this.#pause();
    };
    advance();
  }

  #pause() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#play.textContent = "Play";
  }

  /** @param {number} ms */
  #seek(ms) {
    const before = this.#arrived;
    while (this.#tokens[this.#arrived]?.at <= ms) this.#arrived++;
    while (this.#tokens[this.#arrived - 1]?.at > ms) this.#arrived--;
    const start = Math.floor(Math.max(0, this.#arrived - 1) / WINDOW) * WINDOW;
    const isNew = start !== this.#windowStart;
    if (isNew) this.#fill(start);
    const [from, to] = isNew
      ? [start, start + WINDOW]
      : [before, this.#arrived].sort((a, b) => a - b);
    for (let at = from; at < to; at++)
      this.#spans[at - start]?.classList.toggle("ahead", at >= this.#arrived);
    if (before !== this.#arrived && before > 0)
      this.#spans[this.#arrived - 1 - start]?.scrollIntoView({ block: "nearest" });
    this.#position = this.#scrubber.valueAsNumber = ms;
    this.#readout.textContent = `${this.#arrived} at ${duration(ms)}`;
    this.#moveCursor(ms);
  }

  /** @param {number} start */
  #fill(start) {
    this.#windowStart = start;
    const shown = this.#tokens.slice(start, start + WINDOW);
    const range = `Tokens ${start + 1} to ${start + shown.length}; the scrubber moves to the others.`;
    this.#text.replaceChildren(shown.length < this.#tokens.length ? h("p", "remark", range) : "");
    let block = this.#text;
    this.#spans = shown.map(({ text, kind, index, at, wait }, position) => {
      if (position === 0 || index !== shown[position - 1].index) {
        block = h("div", "plain");
        this.#text.append(h("h3", "", kind.replace("-", " ")), block);
      }
      const className = `token shade${SHADES.findLastIndex((ms) => wait >= ms)}`;
      return block.appendChild(
        h(
          "span",
          {
            className,
            title: `Token ${start + position + 1}: waited ${wait} ms, came at ${duration(at)}`,
          },
          text,
        ),
      );
    });
  }
}
