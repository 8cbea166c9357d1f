// An attempt's tokens and stalls, timed from its request by the same rules as the service's figures.

import { deltaKind, expand } from "./fold.js";

/** A wait that a reader would notice. */
export const STALL_MS = 500;

/**
 * @typedef {{text: string, kind: string, index: number | undefined, at: number, wait: number}} Token
 * @typedef {{position: number, at: number, wait: number}} Stall the position after the last token is the end
 * @typedef {{tokens: Token[], stalls: Stall[], end: number}} Timed
 */

/**
 * A clock that steps back counts as no wait.
 * @param {StreamRecord[]} stream
 * @param {number} startedAt
 * @param {number} durationMs
 * @returns {Timed}
 */
export function timed(stream, startedAt, durationMs) {
  let [previous, at] = [startedAt, 0];
  const tokens = expand(stream).flatMap(({ time, chunk }) => {
    const [kind, text] = [deltaKind(chunk), chunk.text ?? chunk.argumentsDelta ?? ""];
    if (!kind) return [];
    // An empty delta ends no wait.
    const came = text || chunk.name ? time : previous;
    const wait = Math.max(0, came - previous);
    [previous, at] = [came, at + wait];
    return [{ text, kind, index: chunk.index, at, wait }];
  });
  const lastWait = Math.max(0, startedAt + durationMs - previous);
  const stalls = [...tokens, { at: at + lastWait, wait: lastWait }].flatMap(
    ({ at, wait }, position) => (wait >= STALL_MS ? [{ position, at, wait }] : []),
  );
  return { tokens, stalls, end: at + lastWait };
}
