// An attempt token by token: where each begins, how long it was waited for, and a replay.

import { STALL_MS } from "../log/tokens.js";
import { chart } from "./chart.js";
import { button, h, remark } from "./dom.js";
import { duration } from "./words.js";

/** The waits, in milliseconds, from which each darker shade is used. */
const SHADES = [0, 15, 50, 150, STALL_MS];
/** Only this many tokens have elements at a time; the scrubber moves the window. */
const WINDOW = 2000;
const SPEEDS = [0.25, 0.5, 1, 2, 4, 16];

export class Player {
  /** @type {HTMLElement[]} */
  #spans = [];
  #windowStart = -1;
  /** How many tokens have arrived at the replay's position. */
  #arrived = 0;
  #position = 0;
  #frame = 0;
  #text = h("div", { className: "tokens", tabIndex: 0, role: "group", ariaLabel: "Tokens" });
  #ending = h("span", "token shade4", "end");
  #readout = h("span", "remark readout");
  #scrubber = h("input", { type: "range", min: "0", className: "grow", ariaLabel: "Position" });
  #speed = h(
    "select",
    { ariaLabel: "Speed" },
    ...SPEEDS.map((speed) =>
      h("option", { value: `${speed}`, selected: speed === 1 }, `${speed}×`),
    ),
  );
  #play = button("Play", () => (this.#frame ? this.close() : this.#start()), "primary");

  /** @param {import("../log/tokens.js").Timed} timed */
  constructor(timed) {
    this.timed = timed;
    this.plot = chart(timed, (stall) => this.#goTo(stall));
    this.#scrubber.max = `${timed.end}`;
    this.#scrubber.oninput = () => this.#seek(this.#scrubber.valueAsNumber);
    const shades = SHADES.map((ms, shade) =>
      h("span", `shade${shade}`, shade === 0 ? `under ${SHADES[1]} ms` : `${ms}+`),
    );
    this.elements = [
      this.plot.element,
      h("div", "row", this.#play, this.#speed, this.#scrubber, this.#readout),
      h("p", "legend remark", "Wait before each token:", ...shades),
      this.#text,
    ];
    this.#seek(timed.end, 0);
  }

  close() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#play.textContent = "Play";
  }

  /** @param {import("../log/tokens.js").Stall} stall */
  #goTo({ position, at }) {
    this.close();
    this.#seek(at, Math.min(position, this.timed.tokens.length - 1));
    const span = this.#spans[position - this.#windowStart] ?? this.#ending;
    this.#text.querySelector("[aria-current]")?.removeAttribute("aria-current");
    span.ariaCurrent = "true";
    span.scrollIntoView({ block: "center" });
  }

  #start() {
    const { end } = this.timed;
    if (this.#position >= end) this.#position = 0;
    this.#play.textContent = "Pause";
    let last = performance.now();
    const advance = () => {
      const now = performance.now();
      this.#seek(Math.min(end, this.#position + (now - last) * Number(this.#speed.value)));
      last = now;
      if (this.#position < end) this.#frame = requestAnimationFrame(advance);
      else this.close();
    };
    advance();
  }

  /** @param {number} ms @param {number} [wanted] the token to have in the window; by default, the latest */
  #seek(ms, wanted) {
    const [{ tokens }, before] = [this.timed, this.#arrived];
    while (tokens[this.#arrived]?.at <= ms) this.#arrived++;
    while (tokens[this.#arrived - 1]?.at > ms) this.#arrived--;
    const start = Math.floor(Math.max(0, wanted ?? this.#arrived - 1) / WINDOW) * WINDOW;
    const isNew = start !== this.#windowStart;
    if (isNew) this.#fill(start);
    const [from, to] = isNew
      ? [start, start + WINDOW]
      : [before, this.#arrived].sort((a, b) => a - b);
    for (let at = from; at < to; at++)
      this.#spans[at - start]?.classList.toggle("ahead", at >= this.#arrived);
    if (wanted === undefined && before !== this.#arrived)
      this.#spans[this.#arrived - 1 - start]?.scrollIntoView({ block: "nearest" });
    this.#position = this.#scrubber.valueAsNumber = ms;
    this.#readout.textContent = `${this.#arrived} at ${duration(ms)}`;
    this.plot.moveCursor(ms);
  }

  /** @param {number} start */
  #fill(start) {
    const { tokens, stalls } = this.timed;
    this.#windowStart = start;
    const shown = tokens.slice(start, start + WINDOW);
    const range = `Tokens ${start + 1} to ${start + shown.length}; the scrubber moves to the others.`;
    this.#text.replaceChildren(shown.length < tokens.length ? remark(range) : "");
    let block = this.#text;
    this.#spans = shown.map(({ text, kind, index, at, wait }, position) => {
      if (position === 0 || index !== shown[position - 1].index) {
        block = h("div", "plain");
        this.#text.append(h("h3", "", kind.replace("-", " ")), block);
      }
      const className = `token shade${SHADES.findLastIndex((ms) => wait >= ms)}`;
      const title = `Token ${start + position + 1}: waited ${wait} ms, came at ${duration(at)}`;
      return block.appendChild(h("span", { className, title }, text));
    });
    const last = stalls.at(-1);
    if (last?.position === start + shown.length && last.position === tokens.length)
      this.#text.append(h("h3", "", `then ${duration(last.wait)} of nothing`), this.#ending);
  }
}
