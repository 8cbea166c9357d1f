// What the overview charts: how each is read from a group of attempts, and from one.

import { amount, duration } from "./words.js";

/**
 * @typedef {object} Measure
 * @property {string} name
 * @property {(group: Schemas["GroupFigures"]) => number | null | undefined} of
 * @property {(value: number | null | undefined) => string} format
 * @property {(attempt: Schemas["AttemptRow"]) => number | null | undefined} rank the highest is listed
 *   first, and one with none is left out
 * @property {string} order
 */

/** @type {Map<string, Measure>} */
export const MEASURES = new Map([
  [
    "first",
    {
      name: "First token",
      of: (it) => it.firstTokenMedianMs,
      format: duration,
      rank: (it) => it.firstTokenMs,
      order: "the longest wait for a first token first",
    },
  ],
  [
    "speed",
    {
      name: "Tokens a second",
      of: (it) => it.tokensPerSecondMedian,
      format: amount,
      rank: (it) => it.tokensPerSecond && -it.tokensPerSecond,
      order: "the slowest first",
    },
  ],
  [
    "stalls",
    {
      name: "Stalls",
      of: (it) => it.stalls,
      format: amount,
      rank: (it) => (it.stalls > 0 ? it.longestGapMs : null),
      order: "those that stalled, the longest stall first",
    },
  ],
  [
    "failures",
    {
      name: "Failures",
      of: (it) => it.failures,
      format: amount,
      rank: (it) => (it.outcome === "failed" ? Date.parse(it.startedAt ?? "") || 0 : null),
      order: "those that failed, the newest first",
    },
  ],
  [
    "usage",
    {
      name: "Tokens",
      of: tokensOf,
      format: amount,
      rank: tokensOf,
      order: "the most tokens first",
    },
  ],
]);

export const DAY_MS = 86_400_000;

/** @param {Schemas["GroupFigures"] | Schemas["AttemptRow"]} counts */
export function tokensOf({ inputTokens, outputTokens, cacheReadTokens, cacheWriteTokens }) {
  return (
    (inputTokens ?? 0) + (outputTokens ?? 0) + (cacheReadTokens ?? 0) + (cacheWriteTokens ?? 0)
  );
}

/**
 * When the last so many days began, in UTC as the service's days are.
 * @param {string | undefined} days with no number, there is no limit
 */
export function startOf(days) {
  return Number(days) > 0
    ? (Math.floor(Date.now() / DAY_MS) + 1 - Number(days)) * DAY_MS
    : undefined;
}

/** @param {string | undefined} key @returns {[string, Measure]} */
export function measureNamed(key) {
  const all = [...MEASURES];
  return all.find(([name]) => name === key) ?? all[0];
}
