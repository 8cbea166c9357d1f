// The settings that the next prompt will be sent with.

import { call } from "../service/rpc.js";
import { changed } from "./changes.js";

/** @typedef {import("./session.js").Session} Session */

/**
 * For sessions that the next prompt will make: a new one, or the fork of a log in an older format.
 * @type {Map<string | undefined, Settings>}
 */
export const choices = new Map();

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
  return stored && { ...stored, ...choices.get(session?.id) };
}

/**
 * @param {Session | undefined} session
 * @param {Settings} change only what the user changed, so that another tab's changes stand
 */
export async function choose(session, change) {
  if (session && !session.details.value?.needsFork) {
    const saved = saving.then(() =>
      call("session.configure", { sessionId: session.id, ...change }),
    );
    saving = saved.catch(() => {});
    await saved;
  } else choices.set(session?.id, { ...choices.get(session?.id), ...change });
  changed();
}
