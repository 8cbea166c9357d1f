// Tokens over time. A steady stream is a slope, and a stall is a marked plateau.

import { duration, h, svg } from "./dom.js";

/** @typedef {{text: string, kind: string, index: number | undefined, at: number, wait: number}} Token */

/** A wait that a reader would notice. */
export const STALL_MS = 500;
const [WIDTH, HEIGHT] = [1000, 100];
const LABELLED_STALLS = 3;

/** @param {Token[]} tokens */
export function chart(tokens) {
  const total = Math.max(1, tokens.at(-1)?.at ?? 0);
  const x = (/** @type {number} */ ms) => (WIDTH * ms) / total;
  // One step for each column is all that can be seen, however many tokens there are.
  const steps = new Map(
    tokens.map(({ at }, position) => [
      Math.round(x(at)),
      HEIGHT - (HEIGHT * (position + 1)) / tokens.length,
    ]),
  );
  const path = `M0 ${HEIGHT}${[...steps].map(([column, y]) => `H${column}V${y.toFixed(1)}`).join("")}`;
  const stalls = tokens
    .filter(({ wait }) => wait >= STALL_MS)
    .sort((a, b) => b.wait - a.wait)
    .slice(0, WIDTH);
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
    ...stalls.map(({ at, wait }) =>
      svg(
        "rect",
        { class: "stall", x: x(at - wait), width: x(wait), height: HEIGHT },
        svg("title", {}, `A stall of ${duration(wait)}`),
      ),
    ),
    svg("path", { class: "line", d: path }),
    cursor,
  );
  const longest = stalls
    .slice(0, LABELLED_STALLS)
    .map(({ wait }) => duration(wait))
    .join(", ");
  const verdict =
    stalls.length > 0
      ? `${stalls.length} ${stalls.length === 1 ? "stall" : "stalls"}: ${longest}`
      : "no stalls";
  const axis = h(
    "div",
    "row spread remark",
    h("span", "", "0"),
    h("span", stalls.length > 0 ? "failed" : "", verdict),
    h("span", "", duration(total)),
  );
  return {
    element: h("figure", "chart", plot, axis),
    /** @param {number} ms */
    moveCursor: (ms) => cursor.setAttribute("transform", `translate(${x(ms)})`),
  };
}
