// Importing logs, from the file picker or dropped on the page.

import { isImage } from "./composer.js";
import { button, find, link, notify } from "./dom.js";
import { ServiceError, post } from "./rpc.js";

/** @param {(images: File[]) => void} attach takes dropped images, which are no logs */
export function acceptImports(attach) {
  const picker = find("input", "import-files");
  /** @param {File[]} files */
  const importAll = async (files) => {
    for (const file of files) await importFile(file, {});
  };
  find("button", "import").onclick = () => picker.click();
  picker.onchange = () => importAll([...(picker.files ?? [])]).then(() => (picker.value = ""));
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
    attach(files.filter(isImage));
    importAll(files.filter((file) => !isImage(file)));
  };
}

/**
 * @param {File} file
 * @param {Record<string, string>} options
 */
async function importFile(file, options) {
  const reply = await post(
    `session.import?${new URLSearchParams({ name: file.name, ...options })}`,
    file,
  ).catch((error) => {
    return (
      (error instanceof ServiceError && error.details) || {
        sessions: [{ status: "failed", error: String(error.message) }],
      }
    );
  });
  const { sessions } = /** @type {{sessions: ImportOutcome[]}} */ (reply);
  const [failed, kept] = [
    sessions.filter(({ error }) => error),
    sessions.filter(({ error }) => !error),
  ];
  if (kept.length > 0) {
    const notes = kept.flatMap(({ notes }) => notes ?? []);
    const what = kept.length > 1 ? `${kept.length} sessions imported` : `session ${kept[0].status}`;
    // What was changed or dropped stays on the screen until it has been read.
    notify([`${file.name}: ${what}.`, ...notes].join("\n"), notes.length > 0 ? "error" : "info");
    location.hash = link(kept[0].sessionId ?? "");
  }
  if (failed.length > 0) {
    const text = failed.map(({ error }) => `${file.name}: ${error}`).join("\n");
    /** @param {ImportOutcome["code"]} code @param {string} option @param {string} label */
    const remedy = (code, option, label) =>
      failed.some((outcome) => outcome.code === code) &&
      button(label, () => importFile(file, { ...options, [option]: "true" }));
    notify(
      text,
      "error",
      remedy("damaged", "salvage", "Salvage"),
      remedy("differs", "newId", "Import as a copy"),
    );
  }
}
