// What is wrong just now. Each message is drawn from its cause, and so goes with it.

import { explain, mayPass } from "../service/errors.js";
import { dismiss, isBusy, notice } from "../state/actions.js";
import { connection } from "../state/connection.js";
import { button, find, h } from "./dom.js";
import { draw, drawText, show } from "./draw.js";

/** @param {import("../state/session.js").Session | undefined} session */
function troubleOf(session) {
  if (session?.isGone) return "This session has been deleted, or never existed.";
  if (session?.feed.isUnsaved)
    return "The answer could not be saved. The server's disk may be full.";
  if (!session?.error) return "";
  if (connection.status === "online" || !mayPass(session.error)) return explain(session.error);
  return session.isLoaded ? "" : "This session will open when the server answers.";
}

/** @param {import("../state/session.js").Session | undefined} session */
export function drawStatus(session) {
  show(find("p", "offline"), connection.status === "offline");
  show(find("p", "signed-out"), connection.status === "signed-out");
  const trouble = find("p", "trouble");
  drawText(trouble, troubleOf(session));
  show(trouble, trouble.textContent);
  const shown = notice();
  draw(find("div", "notice"), [shown], () => [
    shown &&
      h("div", `notice ${shown.kind}`, h("span", "grow", shown.text), button("Close", dismiss)),
  ]);
}

/** It must come after the views that make such buttons. */
export function drawBusyButtons() {
  for (const element of document.querySelectorAll("[data-group]")) {
    const isDisabled = isBusy(element.getAttribute("data-group") ?? "") ? "true" : null;
    if (element.ariaDisabled !== isDisabled) element.ariaDisabled = isDisabled;
  }
}
