// The open session's title, its two views, and what can be done to it as a whole.

import { confirmed, find, link, reporting } from "./dom.js";
import { download } from "./files.js";
import { call } from "./rpc.js";

const heading = find("h1", "title");

/**
 * @param {string} question
 * @param {string} verb
 * @param {string} [initial] the text to edit, if there is any
 * @returns {Promise<string | undefined>} nothing if the user declines
 */
async function ask(question, verb, initial) {
  const answer = Object.assign(find("input", "answer"), {
    hidden: initial === undefined,
    value: initial ?? "",
  });
  find("span", "question-text").textContent = question;
  find("button", "confirm").textContent = verb;
  const asking = confirmed(find("dialog", "question"));
  answer.select();
  return (await asking) ? answer.value : undefined;
}

/** @param {string} title */
export function setTitle(title) {
  heading.textContent = title;
  document.title = `${title} · dsh`;
}

/**
 * @param {string | undefined} sessionId
 * @param {boolean} isTrajectory
 */
export function showControls(sessionId, isTrajectory) {
  find("div", "session-controls").hidden = sessionId === undefined;
  if (sessionId === undefined) return;
  Object.assign(find("a", "show-chat"), {
    href: link(sessionId),
    ariaCurrent: isTrajectory ? null : "page",
  });
  Object.assign(find("a", "show-trajectory"), {
    href: link(sessionId, { view: "trajectory" }),
    ariaCurrent: isTrajectory ? "page" : null,
  });
  for (const format of ["jsonl", "zip", "md", "html"])
    find("button", `export-${format}`).onclick = reporting(() =>
      download("session.export", { sessionId, format }),
    );
  const actions = find("div", "actions");
  actions.onclick = () => actions.hidePopover();
  find("button", "rename").onclick = reporting(async () => {
    const title = await ask("Title", "Rename", heading.textContent ?? "");
    if (title) await call("session.rename", { sessionId, title });
  });
  find("button", "fork").onclick = reporting(async () => {
    location.hash = link((await call("session.fork", { sessionId })).sessionId);
  });
  find("button", "delete").onclick = reporting(async () => {
    if ((await ask(`Delete “${heading.textContent}” for good?`, "Delete")) !== undefined)
      await call("session.delete", { sessionId });
  });
}
