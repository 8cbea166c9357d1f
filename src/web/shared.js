// Starts an exported file, which shows its sessions and can change nothing.

import { Chat } from "./chat.js";
import { find, h, link, reporting } from "./dom.js";
import { Figures } from "./figures.js";
import { setTitle } from "./header.js";
import { titles } from "./offline.js";
import { Session } from "./session.js";
import { Trajectory } from "./trajectory.js";
import { place, showView } from "./views.js";

/** @type {{id: string, chat: Chat, figures: Figures, trajectory: Trajectory} | undefined} */
let open;

/** @param {string} id */
function openSession(id) {
  const session = new Session(id, { send() {} }, { onChange() {}, onEvent() {}, onTrouble() {} });
  const figures = new Figures(session, () => trajectory.repaint());
  const [chat, trajectory] = [new Chat(session), new Trajectory(session, figures)];
  chat.stayAtStart();
  setTitle(titles.get(id) ?? "");
  reporting(async () => {
    await session.load();
    await Promise.all([chat.update(), figures.refresh()]);
  })();
  return { id, chat, figures, trajectory };
}

function route() {
  const [first] = titles.keys();
  const { id = first, isTrajectory, seq } = place();
  if (id === undefined) return;
  if (id !== open?.id) {
    for (const part of [open?.chat, open?.figures, open?.trajectory]) part?.close();
    open = openSession(id);
  }
  showView(id, isTrajectory);
  open.trajectory.select(seq);
}

const choice = h(
  "select",
  { ariaLabel: "Session", hidden: titles.size < 2 },
  ...[...titles].map(([value, title]) =>
    h("option", { value, selected: value === place().id }, title),
  ),
);
choice.onchange = () => (location.hash = link(choice.value));
find("div", "session-controls").prepend(choice);
window.onhashchange = route;
route();
