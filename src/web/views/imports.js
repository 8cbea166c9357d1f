// Files from the picker or dropped on the page, and one report on all that were imported.

import { closeReport, importAgain, importFiles, jobs } from "../state/imports.js";
import { place } from "../state/place.js";
import { attach } from "./composer.js";
import { button, find, h, linkTo } from "./dom.js";
import { draw, show } from "./draw.js";
import { several } from "./words.js";

/** @typedef {import("../state/imports.js").Job} Job */

const LOG_NAME = /\.(jsonl|zst|zstd|zip)$/i;
const MOST_LISTED = 100;
const VERBS = {
  imported: "imported",
  extended: "extended",
  replaced: "replaced",
  unchanged: "already here",
  failed: "failed",
};

const report = find("section", "import-report");
const picker = find("input", "import-files");

find("button", "import").onclick = () => picker.click();
picker.onchange = () => {
  importFiles([...(picker.files ?? [])]);
  picker.value = "";
};
document.ondragover = (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  const files = [...(event.dataTransfer?.files ?? [])];
  if (files.length === 0) return;
  event.preventDefault();
  const isLog = (/** @type {File} */ file) => LOG_NAME.test(file.name) || place.view !== "chat";
  attach(files.filter((file) => !isLog(file)));
  importFiles(files.filter(isLog));
};

export function drawImports() {
  if (!show(report, jobs.length > 0)) return;
  const done = jobs.filter((job) => job.outcomes);
  const bar = find("progress", "import-progress");
  bar.max = Math.max(
    1,
    jobs.reduce((sum, { file }) => sum + file.size, 0),
  );
  bar.value = jobs.reduce((sum, { sentBytes }) => sum + sentBytes, 0);
  const isBusy = show(bar, done.length < jobs.length);
  draw(find("div", "import-outcome"), [jobs, done.length], () => {
    const faults = done.flatMap(faultsOf);
    const heading = isBusy ? `Importing file ${done.length + 1} of ${jobs.length}…` : tally(done);
    const session = done
      .flatMap((job) => job.outcomes ?? [])
      .find((it) => it.status !== "failed")?.sessionId;
    const unlisted = faults.length - MOST_LISTED;
    return [
      h(
        "div",
        "row",
        h("b", "grow", heading),
        session && linkTo({ session }, "button", "Open"),
        !isBusy && button("Close", closeReport),
      ),
      h(
        "ul",
        { tabIndex: 0, hidden: faults.length === 0 },
        ...faults.slice(0, MOST_LISTED),
        unlisted > 0 && h("li", "", `And ${unlisted} more.`),
      ),
    ];
  });
}

/** @param {Job[]} done */
function tally(done) {
  const outcomes = done.flatMap((job) => job.outcomes ?? []);
  const counts = Object.entries(VERBS).flatMap(([status, verb]) => {
    const count = outcomes.reduce(
      (sum, it) => sum + (it.status === status ? (it.unlisted ?? 1) : 0),
      0,
    );
    return count > 0 ? [`${several(count, status === "failed" ? "log" : "session")} ${verb}`] : [];
  });
  const missing = new Set(outcomes.flatMap((it) => it.missingAttachments ?? [])).size;
  if (missing > 0) counts.push(`${several(missing, "attachment")} missing`);
  return `${counts.join(", ") || "No session was found"}.`;
}

/** @param {Job} job */
function faultsOf(job) {
  return (job.outcomes ?? []).flatMap(
    ({ source, error, code, notes = [], missingAttachments = [] }) => {
      const { length } = missingAttachments;
      const missing =
        length > 0 &&
        `${several(length, "attachment")} missing. Import a ZIP that holds the files too.`;
      const text = [error, ...notes, missing].filter(Boolean).join("\n");
      if (!text) return [];
      return h(
        "li",
        "",
        h("span", error ? "failed" : "", `${source}: ${text}`),
        code === "damaged" && button("Salvage", () => importAgain(job, { salvage: "true" })),
        code === "differs" && button("Import as a copy", () => importAgain(job, { newId: "true" })),
      );
    },
  );
}
