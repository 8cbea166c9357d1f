// What can be done to a session as a whole.

import { call } from "../service/rpc.js";
import { attempt } from "../state/actions.js";
import { forgetDrafts } from "../state/drafts.js";
import { forget, outgoingOf } from "../state/outbox.js";
import { go } from "../state/place.js";
import { forkAndOpen } from "../state/rework.js";
import { askUser } from "./dialogs.js";
import { actsOnce, find } from "./dom.js";
import { isOutdated } from "./draw.js";
import { download } from "./files.js";
import { titleOf } from "./header.js";

const menu = find("div", "actions");
// First, so that a dialog gives the focus back to the menu's button.
menu.addEventListener("click", () => menu.hidePopover(), { capture: true });

/** @param {import("../state/session.js").Session | undefined} session */
export function drawMenu(session) {
  if (!isOutdated(menu, [session]) || !session) return;
  const sessionId = session.id;
  for (const format of ["jsonl", "zip", "md", "html"])
    find("button", `export-${format}`).onclick = () =>
      attempt(() => download("session.export", { sessionId, format }));
  find("button", "rename").onclick = () =>
    askUser({ text: "Title", verb: "Rename", initial: titleOf(session) }, (title) =>
      call("session.rename", { sessionId, title }),
    );
  actsOnce(find("button", "fork"), "fork", () => forkAndOpen(sessionId));
  find("button", "delete").onclick = () =>
    askUser({ text: `Delete “${titleOf(session)}” for good?`, verb: "Delete" }, async () => {
      await call("session.delete", { sessionId });
      forgetDrafts(sessionId);
      outgoingOf(sessionId).forEach(forget);
      go({});
    });
}
