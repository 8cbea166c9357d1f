// What a retry took back stays in the transcript, hidden until it is asked for.

import { button, h } from "./dom.js";
import { messageOf } from "./events.js";

/** @type {WeakMap<Element, {seq: number, rewindsTo?: number}>} */
const places = new WeakMap();

/**
 * The seq of the first message that this event takes back, if it is a retry's.
 * @param {LogEvent} event
 */
function rewindsTo(event) {
  const isMark = event.type === "developer/message" && messageOf(event)?.content.length === 0;
  if (!(event.surfaceOp instanceof Object) || !(isMark || messageOf(event)?.role === "user"))
    return undefined;
  return Number(Object(event.surfaceOp).startSeq);
}

/**
 * The elements that stand for an event: its own, after a switch if it is a retry's.
 * @param {LogEvent} event
 * @param {HTMLElement | undefined} element
 */
export function placed(event, element) {
  const place = { seq: event.seq, rewindsTo: rewindsTo(event) };
  const elements = element ? [element] : [];
  if (place.rewindsTo !== undefined) {
    const toggle = () => elements[0].parentElement?.classList.toggle("with-taken-back");
    elements.unshift(h("div", "row", button("Earlier versions", toggle, "quiet")));
  }
  for (const each of elements) places.set(each, place);
  return elements;
}

/** @param {HTMLElement} transcript */
export function markTakenBack(transcript) {
  let taken = { from: Infinity, until: Infinity };
  for (const element of [...transcript.children].reverse()) {
    const { seq = -1, rewindsTo = Infinity } = places.get(element) ?? {};
    element.classList.toggle("taken-back", taken.from <= seq && seq < taken.until);
    if (rewindsTo < taken.from)
      taken = { from: rewindsTo, until: seq >= taken.from ? taken.until : seq };
  }
}
