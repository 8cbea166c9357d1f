// Going back on what was said: forking, regenerating, editing and withdrawing.

import { blocksIn, isAttempt } from "../log/events.js";
import { codeOf, mayPass } from "../service/errors.js";
import { call, newId } from "../service/rpc.js";
import { notify } from "./actions.js";
import { chosenFor, configure } from "./choices.js";
import { draftFor, draftOf, giveBack, isEmpty, setDraft } from "./drafts.js";
import { go, place } from "./place.js";
import { briefsAfter } from "./session.js";

/** @param {string} sessionId @param {number | null} [atSeq] */
export async function fork(sessionId, atSeq) {
  return (await call("session.fork", { sessionId, atSeq })).sessionId;
}

/** @param {string} sessionId @param {number} [atSeq] */
export async function forkAndOpen(sessionId, atSeq) {
  const from = place;
  const session = await fork(sessionId, atSeq);
  if (place === from) go({ session });
}

/**
 * Retries in the session itself if it can. A summary or an older format may be in the way, and then
 * it is done in a fork from that point.
 * @param {Payloads["session.retry"]} wanted
 * @returns {Promise<string>} the session in which it runs
 */
export async function retry(
  wanted,
  rpcId = newId(),
  makeFork = () => fork(wanted.sessionId, wanted.seq),
) {
  try {
    await call("session.retry", wanted, rpcId);
    return wanted.sessionId;
  } catch (error) {
    if (codeOf(error) !== "session-needs-fork") throw error;
  }
  const sessionId = await makeFork();
  try {
    await configure(sessionId, chosenFor(wanted.sessionId));
    // The fork of an older format has seqs of its own.
    const { briefs } = await briefsAfter(sessionId, -1);
    if (briefs.some((it) => it.rpcId === rpcId)) return sessionId;
    const last = briefs.findLast((it) => (wanted.content ? it.role === "user" : isAttempt(it)));
    const seq = wanted.seq === undefined ? undefined : last?.seq;
    await call("session.retry", { ...wanted, sessionId, seq }, rpcId);
    return sessionId;
  } catch (error) {
    if (!mayPass(error)) await call("session.delete", { sessionId });
    throw error;
  }
}

/**
 * Shows the end of the session in which the conversation goes on, unless the user has left.
 * @param {string | undefined} from
 * @param {string} to
 */
export function goOn(from, to) {
  if (place.session !== from || place.view !== "chat") return;
  go({ session: to });
  if (from !== undefined && from !== to)
    notify("That could not be done in the session itself, so this is a fork of it.", "info");
}

/** @param {string} sessionId @param {number} [seq] by default, the last step */
export async function regenerate(sessionId, seq) {
  goOn(sessionId, await retry({ sessionId, seq }));
}

/** @param {string} session @param {number} seq @param {Block[]} blocks */
export async function startEditing(session, seq, blocks) {
  const destination = { session, editsSeq: seq };
  if (isEmpty(draftFor(destination))) setDraft(destination, await draftOf(blocks));
  go({ session, seq, edit: "true" });
}

/**
 * The list of waiting prompts has only their beginnings, so the whole is taken from the log.
 * @param {string} sessionId
 * @param {string} promptId
 */
export async function withdraw(sessionId, promptId) {
  let [beforeSeq, prompt] = [Number.MAX_SAFE_INTEGER, /** @type {any} */ (undefined)];
  while (!prompt && beforeSeq > 0) {
    const { events, firstSeq } = await call("session.history", { sessionId, beforeSeq });
    const queued = events.flatMap(
      (/** @type {{event: LogEvent}} */ { event }) => event.data?.inserted ?? [],
    );
    [beforeSeq, prompt] = [firstSeq, queued.find((message) => message?.id === promptId)];
  }
  const draft = await draftOf(blocksIn(prompt?.content));
  await call("session.withdraw", { sessionId, promptId }).catch((error) => {
    // It may have been withdrawn all the same.
    if (codeOf(error) === "unreachable") giveBack({ session: sessionId }, draft);
    throw error;
  });
  giveBack({ session: sessionId }, draft);
}
