// What is not in the transcript yet: calls that need the user, and prompts that are queued or unsent.

import { call } from "../service/rpc.js";
import { connection } from "../state/connection.js";
import { draftFor, setDraft } from "../state/drafts.js";
import { forget, outgoingOf, progress, send, takeBack } from "../state/outbox.js";
import { withdraw } from "../state/rework.js";
import { callArguments, plain } from "./blocks.js";
import { button, find, h, onceButton } from "./dom.js";
import { drawEach, show } from "./draw.js";
import { thumbnail } from "./files.js";

/** A prompt that has just been sent is among so many of the last events, if the log has it. */
const RECENT_EVENTS = 500;

/**
 * @param {string | undefined} id
 * @param {import("../state/session.js").Session | undefined} session
 */
export function drawWaiting(id, session) {
  const { calls = [], prompts = [] } = session?.feed.waiting ?? {};
  const outgoing = outgoingOf(id);
  const recent = outgoing.length > 0 ? (session?.briefs.slice(-RECENT_EVENTS) ?? []) : [];
  const unsent = [];
  for (const each of outgoing) {
    const logged = recent.find(({ rpcId }) => rpcId === each.rpcId);
    if (logged && session?.contents.of(logged.seq)) forget(each);
    else if (prompts.some(({ rpcId }) => rpcId === each.rpcId)) forget(each);
    else unsent.push(each);
  }
  show(find("div", "welcome"), id === undefined && unsent.length === 0);
  const sessionId = id ?? "";
  drawEach(find("div", "waiting"), [
    ...calls.map((it) => ({
      key: `${id} ${it.callId}`,
      inputs: [it.needs],
      build: () => card(sessionId, it),
    })),
    ...prompts.map((it) => ({ key: it.promptId, build: () => queued(sessionId, it) })),
    ...unsent.map((it) => ({ key: it, inputs: [statusOf(it)], build: () => bubble(it) })),
  ]);
}

/** @param {string} sessionId @param {WaitingCall} waiting */
function card(sessionId, { callId, name, arguments: text, needs }) {
  const decide = (/** @type {boolean} */ approved) => () =>
    call("session.approve", { sessionId, callId, approved });
  const [question, controls] =
    needs === "approval"
      ? [
          " wants to run.",
          [
            onceButton("Allow", "waiting", decide(true), "primary"),
            onceButton("Deny", "waiting", decide(false)),
          ],
        ]
      : [" is waiting for its result.", resultControls(sessionId, callId, name)];
  return h(
    "div",
    "ask",
    h("p", "", h("b", "", name), question),
    callArguments(text),
    h("div", "row", ...controls),
  );
}

/** @param {string} sessionId @param {string} callId @param {string} name */
function resultControls(sessionId, callId, name) {
  const destination = { session: sessionId, answersCall: callId };
  const result = h("textarea", {
    rows: 2,
    placeholder: "Answer it by hand",
    ariaLabel: `Result of ${name}`,
    value: draftFor(destination).text,
  });
  result.oninput = () => setDraft(destination, { text: result.value, files: [] });
  const answer = async () => {
    await call("session.toolResult", {
      sessionId,
      callId,
      content: [{ type: "text", text: result.value }],
    });
    setDraft(destination);
  };
  return [result, onceButton("Send result", "waiting", answer)];
}

/** @param {string} sessionId @param {Waiting["prompts"][number]} waiting */
function queued(sessionId, { promptId, mode, preview }) {
  return h(
    "div",
    "row queued",
    h("b", "", mode === "steer" ? "Steering" : "Queued"),
    h("span", "clipped grow", preview),
    onceButton("Withdraw", "waiting", () => withdraw(sessionId, promptId), "quiet"),
  );
}

const SENDING = "Sending…";

/** @param {import("../state/outbox.js").Outgoing} outgoing */
function statusOf(outgoing) {
  const state = progress.get(outgoing);
  if (!state) return "It may not have been sent. Sending it again does not repeat it.";
  if (state.isAccepted) return "";
  if (!state.trouble && connection.status !== "offline") return SENDING;
  return `Not sent yet. ${state.trouble ?? ""} It will be tried again.`;
}

/** @param {import("../state/outbox.js").Outgoing} outgoing */
function bubble(outgoing) {
  const [{ text, files }, status] = [outgoing.draft, statusOf(outgoing)];
  const isStuck = status !== "" && status !== SENDING;
  return h(
    "div",
    status ? "unsent" : "unsent accepted",
    h("article", "message user", text && plain(text), ...files.map(thumbnail)),
    h(
      "div",
      "row",
      h("span", isStuck ? "remark failed" : "remark", status),
      !progress.has(outgoing) && button("Send now", () => send(outgoing), "quiet"),
      isStuck && button("Take back", () => takeBack(outgoing), "quiet"),
    ),
  );
}
