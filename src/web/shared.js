// Starts an exported file, which shows its sessions and can change nothing.

import { titles } from "./service/offline.js";
import { drawWith } from "./state/changes.js";
import { go, place } from "./state/place.js";
import { sessionOf } from "./state/session.js";
import { drawChat } from "./views/chat.js";
import { find, h } from "./views/dom.js";
import { showSection } from "./views/draw.js";
import { drawHeader } from "./views/header.js";
import { drawStatus } from "./views/status.js";
import { drawTrajectory } from "./views/trajectory.js";

const [first] = titles.keys();
const choice = h(
  "select",
  { ariaLabel: "Session", hidden: titles.size < 2 },
  ...[...titles].map(([value, title]) => h("option", { value }, title)),
);
choice.onchange = () => go({ session: choice.value });
find("div", "session-controls").prepend(choice);

drawWith(() => {
  const session = sessionOf(place.session ?? first);
  const isTrajectory = place.view === "trajectory";
  choice.value = session.id;
  showSection(isTrajectory ? "trajectory" : "chat");
  drawStatus(session);
  drawHeader(session);
  if (isTrajectory) drawTrajectory(session);
  else drawChat(session);
});
