// What events mean to a reader.

/** @type {Map<string, Role>} */
const ROLES = new Map([
  ["user/message", "user"],
  ["system/message", "system"],
  ["developer/message", "context"],
  ["assistant/message", "assistant"],
  ["tool/result", "tool"],
]);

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
  ["interrupted", "Interrupted: the server stopped before the turn was finished."],
  ["forked", "Forked here, in mid-turn."],
]);

/**
 * The messages that the service sends beside the events of older log formats.
 * @type {WeakMap<LogEvent, Schemas["Message"]>}
 */
const upgraded = new WeakMap();

/**
 * The event of a history item or a frame, made ready for `messageOf`.
 * @param {{event: LogEvent, message?: Schemas["Message"]}} item
 */
export function eventOf({ event, message }) {
  if (message) upgraded.set(event, message);
  return event;
}

/**
 * The message that an event holds, if it holds one.
 * @param {LogEvent} event
 * @returns {Message | undefined}
 */
export function messageOf(event) {
  const message = upgraded.get(event) ?? event.data?.message ?? event.data;
  const role = ROLES.get(event.type) ?? (upgraded.has(event) ? message.role : undefined);
  if (!role || !Array.isArray(message?.content)) return undefined;
  return {
    role: role === "user" && (message.source?.kind || "user") !== "user" ? "context" : role,
    content: message.content.filter((/** @type {unknown} */ block) => block instanceof Object),
    callId: message.toolCallId,
    isError: message.isError,
    rpcId: message.source?.rpcId,
  };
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
