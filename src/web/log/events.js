// What events mean to a reader.

const FAILURES = new Map([
  ["AUTH", "The provider did not accept the key."],
  ["QUOTA", "The provider's balance or quota is used up."],
  ["RATE_LIMIT", "The provider is limiting requests."],
  ["SERVER", "The provider had an error."],
  ["TIMEOUT", "The provider went silent."],
  ["TRANSPORT", "The provider could not be reached."],
  ["STREAM_CLOSED", "The answer broke off."],
  ["EMPTY_RESPONSE", "The model said nothing."],
  ["INVALID_REQUEST", "The provider rejected the request."],
  ["CONTENT_REFUSED", "The model refused."],
]);

const ENDINGS = new Map([
  ["aborted", "Stopped."],
  ["max-tokens", "The answer was cut off at the output cap."],
  ["interrupted", "Interrupted: the turn was not finished."],
  ["forked", "Forked here, in mid-turn."],
]);

/**
 * An imported log may hold anything in place of a block.
 * @param {unknown} content
 * @returns {Block[]}
 */
export function blocksIn(content) {
  return Array.isArray(content) ? content.filter((block) => block instanceof Object) : [];
}

/** @param {Block[]} blocks */
export function textsIn(blocks) {
  return blocks.flatMap(({ type, text }) => (type === "text" ? [String(text)] : []));
}

/** @param {Brief} brief */
export function isAttempt({ type }) {
  return type === "assistant/message" || type === "assistant/attempt";
}

/**
 * The position of the first item at or after `seq`, or else the length.
 * @param {{seq: number}[]} items in order
 * @param {number} seq
 */
export function positionOf(items, seq) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].seq < seq) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * @template {{seq: number}} Item
 * @param {Item[]} items in order
 * @param {number | undefined} seq
 */
export function itemAt(items, seq = -1) {
  const item = items[positionOf(items, seq)];
  return item?.seq === seq ? item : undefined;
}

/** @param {Block[]} blocks */
export function preview(blocks) {
  const said = blocks.filter((block) => block.type !== "reasoning");
  const texts = (said.length > 0 ? said : blocks).map((block) =>
    block.type === "tool-call"
      ? `${block.name} ${block.arguments}`
      : (block.text ?? `[${block.type}]`),
  );
  return texts.join(" ").slice(0, 240);
}

/** @param {Failure | undefined} failure */
export function explainFailure(failure) {
  const detail = failure?.message ?? "No reason was recorded.";
  const plain = FAILURES.get(failure?.code ?? "");
  return plain ? `${plain} (${detail})` : String(detail);
}

/**
 * A turn's end in plain words; empty if it simply completed.
 * @param {{kind?: string, error?: Failure} | undefined} reason
 */
export function explainEnding(reason) {
  if (reason?.kind === "error") return explainFailure(reason.error);
  return reason?.kind === "completed"
    ? ""
    : (ENDINGS.get(reason?.kind ?? "") ?? `Ended: ${reason?.kind}.`);
}

/** @param {LogEvent} event */
export function explainRetry({ data }) {
  const count = data?.maxRetries ? `${data.retry} of ${data.maxRetries}` : data?.retry;
  return `${explainFailure(data?.failure)} Trying again in ${(data?.delayMs / 1000).toFixed(1)} s (${count}).`;
}
