// When the user, the model and the tools were each at work.

import { duration, h } from "./dom.js";
import { messageOf, preview } from "./events.js";

/** @typedef {{lane: string, seq: number, start: number, end: number, className: string, label: string}} Span */

/** A pause between turns can last days, so no pause takes more than this share of the work. */
const LONGEST_PAUSE = 0.015;

/**
 * @param {LogEvent[]} events
 * @param {AttemptStats[]} attempts
 */
function spansOf(events, attempts) {
  /** @type {Span[]} */
  const spans = [];
  /** @type {Map<unknown, LogEvent>} */
  const calls = new Map();
  for (const event of events) {
    const [{ seq, time }, message] = [event, messageOf(event)];
    const called = calls.get(message?.callId ?? null);
    if (event.type === "tool/call") calls.set(event.data?.callId, event);
    if (message?.role === "user")
      spans.push({
        lane: "Input",
        seq,
        start: time,
        end: time,
        className: "user",
        label: preview(message.content),
      });
    if (called)
      spans.push({
        lane: "Tools",
        seq,
        start: called.time,
        end: time,
        className: message?.isError ? "failed" : "tool",
        label: String(called.data.name),
      });
  }
  attempts.forEach(({ seq, turn, step, stepStartedAt, firstDeltaMs, endMs, outcome }, at) => {
    const previous = attempts[at - 1];
    const start =
      stepStartedAt + (previous?.turn === turn && previous.step === step ? previous.endMs : 0);
    const [first, end, label] = [
      stepStartedAt + (firstDeltaMs ?? endMs),
      stepStartedAt + endMs,
      `Turn ${turn}, step ${step}`,
    ];
    spans.push({
      lane: "Model",
      seq,
      start,
      end: first,
      className: "wait",
      label: `${label}: waiting for the first token`,
    });
    spans.push({
      lane: "Model",
      seq,
      start: first,
      end,
      className: outcome === "failed" ? "failed" : "assistant",
      label: `${label}: ${outcome}`,
    });
  });
  return spans.map((span) => ({ ...span, end: Math.max(span.start, span.end) }));
}

/**
 * @param {LogEvent[]} events
 * @param {AttemptStats[]} attempts
 * @param {(seq: number) => void} select
 */
export function timeline(events, attempts, select) {
  const spans = spansOf(events, attempts).sort((a, b) => a.start - b.start);
  const work = spans.reduce((sum, { start, end }) => sum + end - start, 0);
  let [busyUntil, skipped] = [spans[0]?.start ?? 0, spans[0]?.start ?? 0];
  const offsets = spans.map(({ start, end }) => {
    skipped += Math.max(0, start - busyUntil - LONGEST_PAUSE * work);
    busyUntil = Math.max(busyUntil, end);
    return start - skipped;
  });
  const percent = (/** @type {number} */ ms) => `${(100 * ms) / Math.max(1, busyUntil - skipped)}%`;
  return ["Input", "Model", "Tools"].flatMap((name) => {
    const track = h("div", "track");
    spans.forEach(({ lane, seq, start, end, className, label }, at) => {
      if (lane !== name) return;
      // The list below is the way through by keyboard.
      const title = end > start ? `${label} (${duration(end - start)})` : label;
      const bar = h("button", {
        className: `bar ${className}`,
        title,
        tabIndex: -1,
        onclick: () => select(seq),
      });
      Object.assign(track.appendChild(bar).style, {
        left: percent(offsets[at]),
        width: percent(end - start),
      });
    });
    return [h("span", "remark", name), track];
  });
}
