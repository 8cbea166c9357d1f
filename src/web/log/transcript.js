// Which events a reader of the conversation sees.

const REMARKS = [
  "llm/retry",
  "request/notice",
  "turn/end",
  "assistant/attempt",
  "compaction/summary",
];

/** @typedef {{seq: number, brief: Brief, isTakenBack: boolean}} Line */

/**
 * Any other replacement changes what the model sees, not what was said.
 * @param {Brief} brief
 */
function isShown({ type, role, replaces, rewinds }) {
  const isSaid = role !== undefined && (replaces === undefined || role === "system");
  return isSaid || rewinds || REMARKS.includes(type);
}

/**
 * Every line, including those that a retry took back. A system prompt that was replaced has none.
 * @param {Brief[]} briefs
 */
export function linesOf(briefs) {
  /** @type {Line[]} */
  const lines = [];
  const replaced = new Set();
  let takenFrom = Infinity;
  for (const brief of briefs.toReversed()) {
    const { seq, type, role, replaces, rewinds } = brief;
    const outlivesRetries = role === "system" || type === "compaction/summary";
    if (isShown(brief) && !(role === "system" && replaced.has(seq)))
      lines.push({ seq, brief, isTakenBack: seq >= takenFrom && !outlivesRetries });
    if (rewinds) takenFrom = Math.min(takenFrom, replaces ?? seq);
    else replaced.add(replaces);
  }
  return lines.reverse();
}

/** @param {Line[]} lines */
export function withoutTakenBack(lines) {
  const kept = lines.filter((line) => !line.isTakenBack);
  // An answer that was regenerated several times needs only one way to its earlier versions.
  return kept.filter(
    ({ brief }, at) => brief.role || !brief.rewinds || !kept[at + 1]?.brief.rewinds,
  );
}

/**
 * The turn that is running, or else the next.
 * @param {Brief[]} briefs
 */
export function currentTurn(briefs) {
  const edge = briefs.findLast(({ type }) => type === "turn/start" || type === "turn/end");
  return (edge?.turn ?? 0) + (edge?.type === "turn/start" ? 0 : 1);
}
