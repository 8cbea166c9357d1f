// When the user, the model and the tools were each at work.

/** @typedef {{lane: string, seq: number, start: number, end: number, kind: string, label: string}} Span */

/** A pause between turns can last days, so no pause takes more than this share of the work. */
const LONGEST_PAUSE = 0.015;
/** So can a call that waits for its answer. */
const LONGEST_UNFINISHED = 0.15;

/**
 * @param {Brief[]} briefs
 * @param {AttemptStats[]} attempts
 */
export function finishedSpans(briefs, attempts) {
  /** @type {Span[]} */
  const spans = [];
  /** @type {Map<unknown, Brief>} */
  const calls = new Map();
  for (const brief of briefs) {
    const { seq, time: end, type, role, callId, failed, label = "" } = brief;
    const call = calls.get(callId);
    if (role === "user") spans.push({ lane: "Input", seq, start: end, end, kind: role, label });
    if (type === "tool/call") calls.set(callId, brief);
    else if (call && calls.delete(callId)) {
      const kind = failed ? "failed" : "tool";
      spans.push({ lane: "Tools", seq, start: call.time, end, kind, label: call.label ?? "" });
    }
  }
  for (const { seq, turn, step, outcome, startedAt, firstTokenMs, durationMs } of attempts) {
    if (startedAt === undefined || durationMs === undefined) continue;
    const [first, end] = [startedAt + (firstTokenMs ?? 0), startedAt + durationMs];
    const [lane, name] = ["Model", `Turn ${turn}, step ${step}`];
    const kind = outcome === "failed" ? outcome : "assistant";
    spans.push(
      {
        lane,
        seq,
        start: startedAt,
        end: first,
        kind: "wait",
        label: `${name}: before the first token`,
      },
      { lane, seq, start: first, end, kind, label: `${name}: ${outcome}` },
    );
  }
  return spans;
}

/**
 * Each span's place on a line from 0 to 1.
 * @param {Span[]} finished
 * @param {Span[]} unfinished
 */
export function laidOut(finished, unfinished) {
  const lengthOf = (/** @type {Span} */ { start, end }) => Math.max(0, end - start);
  const work = Math.max(
    1,
    finished.reduce((sum, span) => sum + lengthOf(span), 0),
  );
  const spans = [
    ...finished.map((span) => ({ span, length: lengthOf(span) })),
    ...unfinished.map((span) => ({
      span,
      length: Math.min(lengthOf(span), LONGEST_UNFINISHED * work),
    })),
  ].sort((a, b) => a.span.start - b.span.start);
  let busyUntil = spans[0]?.span.start ?? 0;
  let skipped = busyUntil;
  const offsets = spans.map(({ span: { start }, length }) => {
    skipped += Math.max(0, start - busyUntil - LONGEST_PAUSE * work);
    busyUntil = Math.max(busyUntil, start + length);
    return start - skipped;
  });
  const whole = Math.max(1, busyUntil - skipped);
  return spans.map(({ span, length }, at) => ({
    span,
    left: offsets[at] / whole,
    width: length / whole,
  }));
}
