// The settings that the next prompt will be sent with.

import { call } from "../service/rpc.js";
import { Shelf } from "./shelf.js";

/** @typedef {import("./session.js").Session} Session */

/**
 * For sessions that the next prompt will make: a new one, or the fork of a log in an older format.
 * @type {Shelf<Settings>}
 */
export const choices = new Shelf("choices");

/** @param {string} session with none, a new one */
export function chosenFor(session = "") {
  return choices.values.get(session);
}

/**
 * A prompt waits for this, so that it cannot overtake a change that was made before it.
 * @type {Promise<unknown>}
 */
export let saving = Promise.resolve();

/**
 * @param {Session | undefined} session
 * @returns {Settings | undefined} nothing until they are known
 */
export function settingsOf(session) {
  const stored = session ? session.details.value?.settings : {};
  return stored && { ...stored, ...chosenFor(session?.id) };
}

/**
 * @param {Session | undefined} session
 * @param {Settings} change only what the user changed, so that another tab's changes stand
 */
export async function choose(session, change) {
  if (session && !session.details.value?.needsFork) await configure(session.id, change);
  else choices.set(session?.id ?? "", { ...chosenFor(session?.id), ...change });
}

/** @param {string} sessionId @param {Settings | undefined} change */
export async function configure(sessionId, change) {
  if (!change) return;
  const saved = saving.then(() => call("session.configure", { sessionId, ...change }));
  saving = saved.catch(() => {});
  await saved;
}
