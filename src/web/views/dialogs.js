// Dialogs stay open until what they ask for is done, so that a refusal costs nothing that was typed.

import { explain } from "../service/errors.js";
import { find } from "./dom.js";

/** @param {HTMLDialogElement} dialog @param {string} text */
function setRefusal(dialog, text) {
  dialog.querySelector("[role=alert]")?.replaceChildren(text);
}

/** @param {HTMLDialogElement} dialog */
export function open(dialog) {
  setRefusal(dialog, "");
  dialog.showModal();
}

/** @param {HTMLDialogElement} dialog @param {() => unknown} action */
export function onSubmit(dialog, action) {
  dialog.onsubmit = async (event) => {
    if (event.submitter?.hasAttribute("formnovalidate")) return;
    event.preventDefault();
    if (dialog.ariaBusy) return;
    dialog.ariaBusy = "true";
    try {
      await action();
      dialog.close();
    } catch (error) {
      setRefusal(dialog, explain(error));
    }
    dialog.ariaBusy = null;
  };
}

/**
 * @param {{text: string, verb: string, initial?: string}} question with no initial text, it only confirms
 * @param {(answer: string) => unknown} action
 */
export function askUser({ text, verb, initial }, action) {
  const [dialog, answer] = [find("dialog", "question"), find("input", "answer")];
  Object.assign(answer, { hidden: initial === undefined, value: initial ?? "" });
  find("span", "question-text").textContent = text;
  find("button", "confirm").textContent = verb;
  onSubmit(dialog, () => action(answer.value));
  open(dialog);
  answer.select();
}
