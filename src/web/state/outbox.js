// Prompts that the service has not taken yet. A repeated rpcId runs once, so one whose fate is
// unknown can safely be sent again.

import { codeOf, explain, mayPass } from "../service/errors.js";
import { call, newId } from "../service/rpc.js";
import { attempt, dismiss, notify } from "./actions.js";
import { changed, pause } from "./changes.js";
import { choices, chosenFor, configure, saving } from "./choices.js";
import { contentOf, draftFor, giveBack, setDraft } from "./drafts.js";
import { go, place } from "./place.js";
import { fork, goOn, retry } from "./rework.js";
import { briefsAfter } from "./session.js";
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
/**
 * A session's prompts leave in the order in which they were typed.
 * @type {Map<string | undefined, Promise<unknown>>}
 */
const queues = new Map();

/** @param {string | undefined} session */
export function outgoingOf(session) {
  const all = new Map([...outbox.values.values(), ...progress.keys()].map((it) => [it.rpcId, it]));
  return [...all.values()]
    .filter((it) => it.session === session)
    .sort((a, b) => a.typedAt - b.typedAt);
}

/** @param {import("./drafts.js").Destination} destination @param {Mode} mode */
export function submit(destination, mode) {
  const draft = draftFor(destination);
  if (draft.text.trim() === "" && draft.files.length === 0) return;
  const settings = chosenFor(destination.session);
  send({ ...destination, rpcId: newId(), draft, mode, typedAt: Date.now(), settings });
  setDraft(destination);
  dismiss();
  go({ session: destination.session });
}

/** @param {Outgoing} outgoing */
export function send(outgoing) {
  outbox.set(outgoing.rpcId, outgoing);
  progress.set(outgoing, {});
  const before = queues.get(outgoing.session) ?? Promise.resolve();
  queues.set(
    outgoing.session,
    before.then(() => persist(outgoing)),
  );
}

/** @param {Outgoing} outgoing */
export function forget(outgoing) {
  progress.delete(outgoing);
  outbox.set(outgoing.rpcId, undefined);
}

/** @param {Outgoing} outgoing */
export function takeBack(outgoing) {
  const { session, editsSeq, draft, madeId } = outgoing;
  if (madeId) discard(madeId).catch((error) => console.warn("dsh:", error));
  forget(outgoing);
  giveBack(outgoing, draft);
  if (editsSeq !== undefined && place.session === session)
    go({ session, seq: editsSeq, edit: "true" });
}

/** @param {Outgoing} outgoing */
async function persist(outgoing) {
  // This tab or another may take it back.
  while (outbox.values.has(outgoing.rpcId)) {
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
  forget(outgoing);
}

/** @param {Outgoing} outgoing @param {string} sessionId where it went */
function accepted(outgoing, sessionId) {
  const from = outgoing.session;
  outbox.set(outgoing.rpcId, undefined);
  if (progress.has(outgoing)) progress.set(outgoing, { isAccepted: true });
  setTimeout(() => forget(outgoing), LINGER_MS);
  if (sessionId === from) return;
  if (outgoing.editsSeq === undefined) {
    // What was typed or chosen while the session was being made belongs to it.
    for (const later of outgoingOf(from).filter((it) => progress.has(it))) {
      later.session = sessionId;
      if (outbox.values.has(later.rpcId)) outbox.set(later.rpcId, later);
    }
    queues.set(sessionId, queues.get(from) ?? Promise.resolve());
    if (chosenFor(from) !== outgoing.settings) attempt(() => configure(sessionId, chosenFor(from)));
    choices.set(from ?? "", undefined);
    if (place.session === from && place.view === "chat") {
      giveBack({ session: sessionId }, draftFor({ session: from }));
      setDraft({ session: from });
    }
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
    if (seq !== undefined)
      return retry({ sessionId: session, seq, content }, rpcId, () => make(outgoing));
    try {
      return await prompt(session);
    } catch (error) {
      if (codeOf(error) !== "session-needs-fork") throw error;
    }
  }
  const sessionId = await make(outgoing);
  if (session !== undefined) await configure(sessionId, outgoing.settings);
  return prompt(sessionId);
}

/**
 * Makes its session, once however often it is tried.
 * @param {Outgoing} outgoing
 */
async function make(outgoing) {
  const { session: sessionId, editsSeq, rpcId, settings } = outgoing;
  outgoing.madeId ??= sessionId ? await fork(sessionId, editsSeq) : newId();
  if (progress.has(outgoing)) outbox.set(rpcId, outgoing);
  if (!sessionId) {
    await call("session.create", { ...settings, sessionId: outgoing.madeId }).catch((error) => {
      if (codeOf(error) !== "session-exists") throw error;
    });
  }
  return outgoing.madeId;
}

/**
 * Deletes a session that was made for a prompt, unless it has been used.
 * @param {string} sessionId
 */
async function discard(sessionId) {
  const { briefs } = await briefsAfter(sessionId, -1);
  const own = briefs.slice(briefs.findLastIndex(({ type }) => type === "session/end-seed") + 1);
  const { prompts } = await call("session.pending", { sessionId });
  if (prompts.length === 0 && !own.some(({ type }) => type === "turn/start"))
    await call("session.delete", { sessionId });
}
