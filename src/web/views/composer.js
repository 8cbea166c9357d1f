// The box that prompts are typed into.

import { currentTurn } from "../log/transcript.js";
import { call } from "../service/rpc.js";
import { draftFor, isEmpty, setDraft } from "../state/drafts.js";
import { submit } from "../state/outbox.js";
import { go, place } from "../state/place.js";
import { actsOnce, find, h, onceButton } from "./dom.js";
import { draw, drawText, isOutdated, show } from "./draw.js";
import { thumbnail } from "./files.js";

/** Safari ends a composition before the Enter that confirmed it, and marks that key thus. */
const IME_KEY_CODE = 229;

const form = find("form", "composer");
const input = find("textarea", "prompt");
const picker = find("input", "files");
const [stop, send] = [find("button", "stop"), find("button", "send")];

function destination() {
  return { session: place.session, editsSeq: place.text("edit") ? place.seq : undefined };
}

/** The box shows the draft of this, which for a frame after a move is not where the page is. */
let shown = destination();

/** @param {Partial<Draft>} change */
function changeDraft(change) {
  setDraft(shown, { ...draftFor(shown), ...change });
}

/** @param {File[]} files */
export function attach(files) {
  changeDraft({ files: [...draftFor(shown).files, ...files] });
}

/** @param {KeyboardEvent} event */
export function isComposing(event) {
  return event.isComposing || event.keyCode === IME_KEY_CODE;
}

/** @param {Mode} mode */
function sendDraft(mode) {
  if (send.disabled) return;
  submit(shown, mode);
  showDraft();
}

function showDraft() {
  shown = destination();
  const { text } = draftFor(shown);
  if (input.value !== text) input.value = text;
}

// It may have been typed before this script ran.
if (input.value) changeDraft({ text: input.value });
input.addEventListener("input", () => changeDraft({ text: input.value }));
input.addEventListener("paste", ({ clipboardData }) => {
  // Text from a document comes with a picture of itself.
  if (!clipboardData?.types.includes("text/plain")) attach([...(clipboardData?.files ?? [])]);
});
input.addEventListener("keydown", (event) => {
  if (isComposing(event) || event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  sendDraft(event.ctrlKey || event.metaKey ? "steer" : "queue");
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  sendDraft("queue");
});
// A draft may move to another session between two frames, and the next key must follow it.
input.addEventListener("beforeinput", ({ isComposing }) => isComposing || showDraft());
find("button", "steer").onclick = () => sendDraft("steer");
find("button", "attach").onclick = () => picker.click();
picker.onchange = () => {
  attach([...(picker.files ?? [])]);
  picker.value = "";
};
find("button", "cancel-edit").onclick = () => {
  setDraft(shown);
  go({ session: place.session, seq: place.seq });
};

/** @param {import("../state/session.js").Session | undefined} session */
export function drawComposer(session) {
  showDraft();
  const draft = draftFor(shown);
  const isRunning = session !== undefined && (session.isRunning || session.live !== undefined);
  const isEditing = shown.editsSeq !== undefined;
  // With the turn named, a stop that comes late cannot end the next.
  actsOnce(
    stop,
    "stop",
    () =>
      session &&
      call("session.cancel", { sessionId: session.id, turn: currentTurn(session.briefs) }),
  );
  show(stop, isRunning && !session.isGone);
  // A stray key must not cut another program's request.
  stop.title = session?.briefs.at(-1)?.type === "request/sent" ? "" : "Esc";
  show(find("button", "steer"), isRunning && !isEditing);
  show(find("p", "editing"), isEditing);
  drawText(send, isRunning && !isEditing ? "Queue" : "Send");
  send.disabled = session?.isGone ?? false;
  // The draft of a session that is gone can still be copied.
  const isShown = show(form, place.view === "chat" && !(send.disabled && isEmpty(draft)));
  draw(find("div", "attachments"), draft.files, () => draft.files.map(chip));
  if (isOutdated(form, [isShown, shown.session, shown.editsSeq]) && isShown && !place.text("find"))
    input.focus();
}

/** @param {File} file */
function chip(file) {
  const remove = () => changeDraft({ files: draftFor(shown).files.filter((it) => it !== file) });
  const removal = Object.assign(onceButton("Remove", "remove", remove, "quiet"), {
    ariaLabel: `Remove ${file.name}`,
  });
  return h("span", "row", thumbnail(file), removal);
}
