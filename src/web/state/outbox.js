// Prompts that the service has not taken yet. A repeated rpcId runs once, so one whose fate is
// unknown can safely be sent again.

import { codeOf, explain, mayPass } from "../service/errors.js";
import { call, newId } from "../service/rpc.js";
import { dismiss, notify } from "./actions.js";
import { changed, pause } from "./changes.js";
import { choices, saving } from "./choices.js";
import { contentOf, draftFor, giveBack, setDraft } from "./drafts.js";
import { go, place } from "./place.js";
import { goOn, retry } from "./rework.js";
import { Shelf } from "./shelf.js";

/**
 * @typedef {import("./drafts.js").Destination & {
 *   rpcId: string, draft: Draft, mode: Mode, typedAt: number, settings?: Settings, madeId?: string,
 * }} Outgoing `madeId` is the session that is made for it, if it needs one
 * @typedef {{isAccepted?: boolean, trouble?: string}} Progress
 */

const RETRY_MS = 1000;
/** An accepted prompt is still shown from here for so long, or until its session shows it. */
const LINGER_MS = 2000;

/** @type {Shelf<Outgoing>} */
export const outbox = new Shelf("outbox");
/**
 * Of those that this tab is sending. One that a closed tab left waits until the user says so.
 * @type {Map<Outgoing, Progress>}
 */
export const progress = new Map();
/** Prompts leave in the order in which they were typed. */
let queue = Promise.resolve();

/** @param {string | undefined} session */
export function outgoingOf(session) {
  const all = new Set([...outbox.values.values(), ...progress.keys()]);
  return [...all].filter((it) => it.session === session).sort((a, b) => a.typedAt - b.typedAt);
}

/** @param {import("./drafts.js").Destination} destination @param {Mode} mode */
export function submit(destination, mode) {
  const draft = draftFor(destination);
  if (draft.text.trim() === "" && draft.files.length === 0) return;
  const settings = choices.get(destination.session);
  send({ ...destination, rpcId: newId(), draft, mode, typedAt: Date.now(), settings });
  setDraft(destination);
  dismiss();
  go({ session: destination.session });
}

/** @param {Outgoing} outgoing */
export function send(outgoing) {
  outbox.set(outgoing.rpcId, outgoing);
  progress.set(outgoing, {});
  queue = queue.then(() => persist(outgoing));
}

/** @param {Outgoing} outgoing */
export function forget(outgoing) {
  progress.delete(outgoing);
  outbox.set(outgoing.rpcId, undefined);
}

/** @param {Outgoing} outgoing */
export function takeBack(outgoing) {
  const { session, editsSeq, draft } = outgoing;
  forget(outgoing);
  giveBack(outgoing, draft);
  if (editsSeq !== undefined && place.session === session)
    go({ session, seq: editsSeq, edit: "true" });
}

/** @param {Outgoing} outgoing */
async function persist(outgoing) {
  while (progress.has(outgoing)) {
    try {
      return accepted(outgoing, await deliver(outgoing));
    } catch (error) {
      if (!progress.has(outgoing)) return;
      if (!mayPass(error)) {
        takeBack(outgoing);
        return notify(explain(error), "error");
      }
      progress.set(outgoing, { trouble: explain(error) });
      changed();
      await pause(RETRY_MS);
    }
  }
}

/** @param {Outgoing} outgoing @param {string} sessionId where it went */
function accepted(outgoing, sessionId) {
  const from = outgoing.session;
  outbox.set(outgoing.rpcId, undefined);
  if (progress.has(outgoing)) progress.set(outgoing, { isAccepted: true });
  setTimeout(() => forget(outgoing), LINGER_MS);
  if (sessionId === from) return;
  // What was typed while the session was being made belongs to it.
  for (const later of outgoingOf(from).filter((it) => progress.has(it))) later.session = sessionId;
  if (from !== undefined) choices.delete(from);
  if (place.session === from && place.view === "chat") {
    giveBack({ session: sessionId }, draftFor({ session: from }));
    setDraft({ session: from });
  }
  goOn(from, sessionId);
}

/**
 * @param {Outgoing} outgoing
 * @returns {Promise<string>} the session that took it
 */
async function deliver(outgoing) {
  const { session, editsSeq: seq, draft, mode, rpcId } = outgoing;
  const [content] = await Promise.all([contentOf(draft), saving]);
  const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
  const clientTimeZone = timeZone.match(/^(?!Etc\/Unknown)\w.*/)?.[0];
  const prompt = (/** @type {string} */ sessionId) =>
    call("session.prompt", { sessionId, content, mode, clientTimeZone }, rpcId).then(
      () => sessionId,
    );
  if (session !== undefined) {
    if (seq !== undefined) return retry({ sessionId: session, seq, content }, rpcId);
    try {
      return await prompt(session);
    } catch (error) {
      if (codeOf(error) !== "session-needs-fork") throw error;
    }
  }
  const sessionId = await make(outgoing);
  try {
    if (session !== undefined && outgoing.settings)
      await call("session.configure", { sessionId, ...outgoing.settings });
    return await prompt(sessionId);
  } catch (error) {
    if (!mayPass(error)) await discard(sessionId);
    throw error;
  }
}

/**
 * Makes its session, once however often it is tried.
 * @param {Outgoing} outgoing
 */
async function make(outgoing) {
  const { session: sessionId, rpcId, settings } = outgoing;
  outgoing.madeId ??= sessionId ? (await call("session.fork", { sessionId })).sessionId : newId();
  if (progress.has(outgoing)) outbox.set(rpcId, outgoing);
  if (!sessionId) {
    await call("session.create", { ...settings, sessionId: outgoing.madeId }).catch((error) => {
      if (codeOf(error) !== "session-exists") throw error;
    });
  }
  return outgoing.madeId;
}

/**
 * Deletes a session that was made for a refused prompt, unless it has been used since.
 * @param {string} sessionId
 */
async function discard(sessionId) {
  const { events } = await call("session.history", { sessionId, maxMessages: 1 });
  const last = events.at(-1)?.event.type ?? "session/end-seed";
  if (last === "session/end-seed") await call("session.delete", { sessionId });
}
