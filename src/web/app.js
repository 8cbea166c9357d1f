// Joins the parts of the page, and shows whatever the URL names.

import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { find, link, notify, reporting } from "./dom.js";
import { Figures } from "./figures.js";
import { setTitle } from "./header.js";
import { acceptImports } from "./imports.js";
import { ServiceError, call } from "./rpc.js";
import { Session } from "./session.js";
import { SettingsPanel } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Socket } from "./socket.js";
import { Trajectory } from "./trajectory.js";
import { place, showView } from "./views.js";

/** @type {{session: Session, figures: Figures, trajectory: Trajectory, details: Promise<Info>} | undefined} */
let open;
let chat = new Chat(undefined);
/** @type {Promise<string> | undefined} */
let creating;
/**
 * Prompts on their way to a session that is still being made.
 * @type {Map<string, HTMLElement>}
 */
let unsent = new Map();

const sidebar = new Sidebar();
const settings = new SettingsPanel();
const composer = new Composer({
  show(rpcId, bubble) {
    unsent.set(rpcId, bubble);
    find("div", "welcome").hidden = true;
    find("div", "unsent").append(bubble);
    chat.follow();
  },
  hide(rpcId) {
    unsent.get(rpcId)?.remove();
    unsent.delete(rpcId);
  },
  writableSession: () => (creating ??= writableSession().finally(() => (creating = undefined))),
  stop: () => open && call("session.cancel", { sessionId: open.session.id }),
});

const mux = new Socket("mux", {
  onOpen() {
    find("p", "offline").hidden = true;
    find("p", "signed-out").hidden = true;
    open?.session.subscribe();
  },
  onClose: explainClosedSocket,
  onFrame(frame) {
    if (open && "sessionId" in frame && frame.sessionId === open.session.id)
      open.session.take(frame);
  },
});

new Socket("host", {
  onOpen() {
    sidebar.refresh();
    settings.loadProviders().catch(console.warn);
  },
  onFrame(frame) {
    sidebar.refresh();
    if (frame.type !== "host/session-removed" || frame.sessionId !== open?.session.id) return;
    notify("The session was deleted.", "info");
    location.hash = "";
  },
});

/** A browser does not say why a socket was refused, so a call finds out whether it was the token. */
async function explainClosedSocket() {
  const [offline, signedOut] = [find("p", "offline"), find("p", "signed-out")];
  // The call may hang, so what is known already is shown first.
  offline.hidden = !signedOut.hidden;
  const failure = await call("provider.list", {}).catch((error) => error);
  if (mux.isOpen) return;
  const isSignedOut = failure instanceof ServiceError && failure.code === "unauthorized";
  signedOut.hidden = !isSignedOut;
  offline.hidden = isSignedOut;
}

/** Sessions of an older format are continued through a fork. */
async function writableSession() {
  const current = open;
  if (current && !(await current.details).needsFork) return current.session.id;
  const { sessionId } = await (current
    ? call("session.fork", { sessionId: current.session.id })
    : call("session.create", settings.values));
  if (current)
    notify(
      "That session has an older format, so the conversation goes on in a fork of it.",
      "info",
    );
  history.pushState(null, "", link(sessionId));
  route(unsent);
  return sessionId;
}

/** @param {string} id */
function openSession(id) {
  const session = new Session(id, mux, {
    onChange() {
      if (open?.session !== session) return;
      composer.setRunning(session.running);
      chat.update();
      trajectory.repaint();
    },
    onEvent({ type, data }) {
      if (type === "session/title") setTitle(String(data?.title));
      if (["assistant/attempt", "step/end", "turn/end"].includes(type)) figures.refresh();
    },
    onTrouble: (message) => notify(message, "error"),
  });
  session.unsent = unsent;
  const figures = new Figures(session, () => trajectory.repaint());
  const trajectory = new Trajectory(session, figures);
  const loading = session.load();
  // What the reader is waiting for comes first; these two may read the whole session.
  const details = loading.then(() => call("session.get", { sessionId: id }));
  reporting(async () => {
    await loading.then(
      () => {
        if (open?.session !== session) return;
        session.listener.onChange();
        session.subscribe();
      },
      () => {},
    );
    const { title, settings: values } = await details;
    if (open?.session !== session) return;
    if (find("h1", "title").textContent === "") setTitle(title ?? "Untitled");
    settings.show(id, values);
    figures.refresh();
  })();
  return { session, figures, trajectory, details };
}

/** @param {Map<string, HTMLElement>} carried prompts that belong to the session about to be shown */
function route(carried = new Map()) {
  const { id, isTrajectory, seq } = place();
  if (id === undefined || id !== open?.session.id) {
    for (const part of [chat, open?.session, open?.figures, open?.trajectory]) part?.close();
    unsent = carried;
    setTitle(id === undefined ? "New session" : "");
    settings.show(id, {});
    composer.setRunning(false);
    open = id === undefined ? undefined : openSession(id);
    chat = new Chat(open?.session);
    find("div", "unsent").append(...unsent.values());
    sidebar.select(id);
  }
  showView(id, isTrajectory);
  open?.trajectory.select(seq);
  if (!isTrajectory) composer.focus();
}

acceptImports((images) => composer.attach(images));
window.onhashchange = () => route();
route();
