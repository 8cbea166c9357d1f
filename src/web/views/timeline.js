// The whole session as three lanes. The list below it is the way through by keyboard.

import { finishedSpans, laidOut } from "../log/spans.js";
import { memo } from "../state/changes.js";
import { go } from "../state/place.js";
import { find, h } from "./dom.js";
import { draw } from "./draw.js";
import { duration } from "./words.js";

/** @typedef {import("../log/spans.js").Span} Span */

const LANES = ["Input", "Model", "Tools"];
/** Of the spans of one kind that start in the same column, only one could be seen. */
const COLUMNS = 300;

const spansOf = memo(finishedSpans);

/**
 * @param {import("../state/session.js").Session} session
 * @param {Span[]} unfinished
 * @param {number | undefined} selected
 */
export function drawTimeline(session, unfinished, selected) {
  const finished = spansOf(session.briefs, session.attempts);
  const container = find("div", "timeline");
  draw(container, [finished, selected, JSON.stringify(unfinished)], () => {
    const all = laidOut(finished, unfinished);
    const cursor =
      selected === undefined ? undefined : all.find(({ span }) => span.seq >= selected);
    return LANES.flatMap((lane) => {
      const placed = all.filter(({ span }) => span.lane === lane);
      const widestLast = placed.toSorted((a, b) => a.width - b.width);
      const seen = new Map(
        widestLast.map((it) => [`${it.span.kind} ${Math.floor(it.left * COLUMNS)}`, it]),
      );
      const track = h(
        "div",
        "track",
        ...[...seen.values()].map(bar),
        cursor && at(h("span", "cursor"), cursor.left),
      );
      track.onclick = ({ clientX }) => {
        const { left, width } = track.getBoundingClientRect();
        const seq = nearest(placed, (clientX - left) / width)?.span.seq;
        go({
          session: session.id,
          view: "trajectory",
          seq: Number.isFinite(seq) ? seq : undefined,
        });
      };
      return [h("span", "remark", lane), track];
    });
  });
}

/** @param {ReturnType<typeof laidOut>} placed @param {number} x */
function nearest(placed, x) {
  const distance = (/** @type {{left: number, width: number}} */ it) =>
    Math.max(0, it.left - x, x - it.left - it.width);
  return placed.toSorted((a, b) => distance(a) - distance(b)).at(0);
}

/** @param {HTMLElement} element @param {number} left */
function at(element, left) {
  element.style.left = `min(${100 * left}%, 100% - 3px)`;
  return element;
}

/** @param {ReturnType<typeof laidOut>[number]} placed */
function bar({ span: { kind, label, start, end }, left, width }) {
  const title = end > start ? `${label} (${duration(end - start)})` : label;
  const element = at(h("span", { className: `bar ${kind}`, title }), left);
  element.style.width = `${100 * width}%`;
  return element;
}
