// What the user sets off, and the notice of how it went.

import { explain } from "../service/errors.js";
import { changed, pause } from "./changes.js";
import { connection } from "./connection.js";
import { place } from "./place.js";

/** Longer than a double click, whose second half may land on what has taken the button's place. */
const REPEAT_MS = 600;
const INFO_MS = 6000;

/** @type {Set<string>} */
const busy = new Set();
/** @type {{text: string, kind: "error" | "info", place: object, epoch: number} | undefined} */
let latest;

/** It is about one place and one connection, and goes with either. */
export function notice() {
  return latest?.place === place && latest.epoch === connection.epoch ? latest : undefined;
}

export function dismiss() {
  latest = undefined;
  changed();
}

/** @param {string} text @param {"error" | "info"} kind */
export function notify(text, kind) {
  const made = (latest = { text, kind, place, epoch: connection.epoch });
  if (kind === "info") setTimeout(() => latest === made && dismiss(), INFO_MS);
  changed();
}

/**
 * Shows why the action failed, in place of whatever failed before.
 * @param {() => unknown} action
 */
export async function attempt(action) {
  dismiss();
  try {
    await action();
  } catch (error) {
    notify(explain(error), "error");
  }
  changed();
}

/** @param {string} group */
export function isBusy(group) {
  return busy.has(group);
}

/**
 * The same, unless an action of this group is under way or has only just begun.
 * @param {string} group
 * @param {() => unknown} action
 */
export async function once(group, action) {
  if (busy.has(group)) return;
  busy.add(group);
  await Promise.all([attempt(action), pause(REPEAT_MS)]);
  busy.delete(group);
  changed();
}
