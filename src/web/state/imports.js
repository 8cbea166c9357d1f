// Logs that are being imported, and what came of each.

import { ServiceError, explain } from "../service/errors.js";
import { upload } from "../service/rpc.js";
import { changed } from "./changes.js";
import { draftFor, isEmpty } from "./drafts.js";
import { go, place } from "./place.js";

/**
 * @typedef {{salvage?: "true", newId?: "true"}} Options
 * @typedef {{file: File, options: Options, sentBytes: number, outcomes?: ImportOutcome[]}} Job
 */

/**
 * Every file since the report was last closed.
 * @type {Job[]}
 */
export let jobs = [];
let queue = Promise.resolve();

export function closeReport() {
  jobs = [];
  changed();
}

/** @param {File[]} files */
export function importFiles(files) {
  if (files.length === 0) return;
  const added = files.map((file) => ({ file, options: {}, sentBytes: 0 }));
  jobs = jobs.every((job) => job.outcomes) ? added : [...jobs, ...added];
  start(added);
}

/** @param {Job} job @param {Options} remedy */
export function importAgain(job, remedy) {
  const again = { file: job.file, options: { ...job.options, ...remedy }, sentBytes: 0 };
  jobs = jobs.map((other) => (other === job ? again : other));
  start([again]);
}

/** @param {Job[]} added */
function start(added) {
  const from = place;
  queue = queue.then(async () => {
    for (const job of added) await run(job);
    const kept = added.flatMap((job) => job.outcomes ?? []).find((it) => it.status !== "failed");
    // What the user is typing must not end up in another session.
    if (kept?.sessionId && place === from && isEmpty(draftFor(place)))
      go({ session: kept.sessionId });
  });
  changed();
}

/** @param {Job} job */
async function run(job) {
  const { file, options } = job;
  const onProgress = (/** @type {number} */ bytes) => {
    job.sentBytes = bytes;
    changed();
  };
  const path = `session.import?${new URLSearchParams({ name: file.name, ...options })}`;
  const reply = await upload(path, file, onProgress).catch((error) => {
    const failed = { source: file.name, status: "failed", error: explain(error) };
    return (error instanceof ServiceError && error.details) || { sessions: [failed] };
  });
  job.outcomes = /** @type {Schemas["Imported"]} */ (reply).sessions;
  onProgress(file.size);
}
