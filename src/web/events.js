// What events of any log format mean to a reader.

/** @type {Map<string, Role>} */
const ROLES = new Map([
  ["user/message", "user"],
  ["steering/message", "user"],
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
 * The message that an event holds, if it holds one.
 * @param {LogEvent} event
 * @returns {Message | undefined}
 */
export function messageOf({ type, data }) {
  const [role, message] = [ROLES.get(type), data?.message ?? data];
  if (!role || !Array.isArray(message?.content)) return undefined;
  // Up to v3, a tool's result is wrapped in a block.
  const wrapped =
    message.content[0]?.type === "tool-result" && Array.isArray(message.content[0].content);
  const { content, toolCallId, callId, isError } = wrapped ? message.content[0] : message;
  return {
    role: role === "user" && (message.source?.kind ?? "user") !== "user" ? "context" : role,
    content: content.filter((/** @type {unknown} */ block) => block instanceof Object),
    callId: toolCallId ?? callId,
    isError,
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
