// One line of the transcript.

import { explainEnding, explainRetry, preview, textsIn } from "../log/events.js";
import { isReadOnly } from "../service/rpc.js";
import { forkAndOpen, regenerate, startEditing } from "../state/rework.js";
import { blockElements } from "./blocks.js";
import { button, folded, h, linkTo, onceButton, remark } from "./dom.js";
import { copyButton } from "./markdown.js";
import { several } from "./words.js";

/**
 * @typedef {object} Look
 * @property {string} session
 * @property {boolean} isSought it is shown unfolded
 * @property {boolean} canRework
 * @property {boolean} isLastEnding
 * @property {boolean} hasTokens
 * @property {string | undefined} toolName
 */

/**
 * @param {Brief} brief
 * @param {Content} content
 * @param {Look} look
 * @returns {Child}
 */
export function messageElement(brief, content, look) {
  const { event, blocks } = content;
  switch (brief.type) {
    case "llm/retry":
      return remark(explainRetry(event));
    case "request/notice":
      return remark(`${event.data?.message}`);
    case "turn/end":
      return ending(event, look);
    case "compaction/summary": {
      const count = several(event.data?.shadowedSeqs?.length ?? 0, "earlier message");
      const label = `From here the model sees a summary in place of ${count}`;
      return folded("aside summary", [label], () => blockElements(content), look.isSought);
    }
  }
  if (blocks.length === 0) return undefined;
  if (brief.role === "user") return prompt(content, look);
  if (brief.role === undefined || brief.role === "assistant") return answer(brief, content, look);
  const label = {
    system: brief.replaces === undefined ? "System" : "New system prompt",
    context: "Context",
    tool: `${brief.failed ? "Error" : "Result"}${look.toolName ? ` of ${look.toolName}` : ""}`,
  }[brief.role];
  return folded(
    `aside ${brief.role} ${brief.failed ? "failed" : ""}`,
    [h("b", "", label), h("span", "clipped", preview(blocks))],
    () => blockElements(content),
    look.isSought,
  );
}

/** @param {Content} content @param {Look} look */
function prompt(content, { session, canRework }) {
  const edit = () => startEditing(session, content.event.seq, content.blocks);
  return h(
    "div",
    "prompt",
    canRework && button("Edit", edit, "quiet rework"),
    h("article", "message user", ...blockElements(content)),
  );
}

/** @param {Brief} brief @param {Content} content @param {Look} look */
function answer({ seq, role }, content, { session, isSought, canRework, hasTokens }) {
  const said = textsIn(content.blocks).join("\n\n");
  const tools = h(
    "div",
    "row tools",
    !role && h("span", "remark", "Unfinished; the model will not see this."),
    said && copyButton(said),
    hasTokens && linkTo({ session, view: "trajectory", seq }, "button quiet", "Tokens"),
    role &&
      canRework &&
      onceButton("Regenerate", "retry", () => regenerate(session, seq), "quiet rework"),
    content.model && h("span", "remark model", content.model),
  );
  const className = role ? "message assistant" : "message assistant cut";
  return h("article", className, ...blockElements(content, isSought), tools);
}

/** @param {LogEvent} event @param {Look} look */
function ending({ seq, data }, { session, canRework, isLastEnding }) {
  const fork = () => forkAndOpen(session, seq);
  const why = explainEnding(data?.reason);
  const mayTryAgain = why && canRework && isLastEnding;
  return h(
    "div",
    "turn-end",
    h("span", data?.reason?.kind === "error" ? "remark grow failed" : "remark grow", why),
    mayTryAgain && onceButton("Try again", "retry", () => regenerate(session), "quiet rework"),
    !isReadOnly && onceButton("Fork from here", "fork", fork, "quiet"),
  );
}
