// Tokens over time. A steady stream is a slope, and a stall is a marked plateau.

import { button, h, svg } from "./dom.js";
import { duration, several } from "./words.js";

/** @typedef {import("../log/tokens.js").Stall} Stall */

const [WIDTH, HEIGHT] = [1000, 100];
const LABELLED_STALLS = 5;

/**
 * @param {import("../log/tokens.js").Timed} timed
 * @param {(stall: Stall) => void} choose
 */
export function chart({ tokens, stalls, end }, choose) {
  const x = (/** @type {number} */ ms) => (WIDTH * ms) / Math.max(1, end);
  // One step for each column is all that can be seen, however many tokens there are.
  const steps = new Map(
    tokens.map(({ at }, position) => [
      Math.round(x(at)),
      HEIGHT - (HEIGHT * (position + 1)) / tokens.length,
    ]),
  );
  const rises = [...steps].map(([column, y]) => `H${column}V${y.toFixed(1)}`);
  const path = `M0 ${HEIGHT}${rises.join("")}H${WIDTH}`;
  const longest = stalls.toSorted((a, b) => b.wait - a.wait).slice(0, WIDTH);
  const plateau = (/** @type {Stall} */ stall) => {
    const { at, wait } = stall;
    const title = svg("title", {}, `A stall of ${duration(wait)}`);
    const rect = svg(
      "rect",
      { class: "stall", x: x(at - wait), width: x(wait), height: HEIGHT },
      title,
    );
    rect.onclick = () => choose(stall);
    return rect;
  };
  const cursor = svg("line", { class: "cursor", y2: HEIGHT });
  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": "Tokens over time",
    },
    svg("path", { class: "area", d: `${path}V${HEIGHT}Z` }),
    ...longest.map(plateau),
    svg("path", { class: "curve", d: path }),
    cursor,
  );
  const verdict = h(
    "span",
    stalls.length > 0 ? "verdict failed" : "verdict",
    stalls.length > 0 ? `${several(stalls.length, "stall")}: ` : "no stalls",
    ...longest
      .slice(0, LABELLED_STALLS)
      .map((stall) => button(duration(stall.wait), () => choose(stall), "quiet")),
  );
  const axis = h(
    "div",
    "row spread remark",
    h("span", "", "0"),
    verdict,
    h("span", "", duration(end)),
  );
  return {
    element: h("figure", "chart", plot, axis),
    /** @param {number} ms */
    moveCursor: (ms) => cursor.setAttribute("transform", `translate(${x(ms)})`),
  };
}
