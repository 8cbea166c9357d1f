// The two sockets, and what they say about the service as a whole.

import { codeOf } from "../service/errors.js";
import { call } from "../service/rpc.js";
import { Socket } from "../service/socket.js";
import { changed } from "./changes.js";

export const connection = {
  /** @type {"connecting" | "online" | "offline" | "signed-out"} */
  status: "connecting",
  /** Counts the times that it has come up. Whatever was read before may be out of date. */
  epoch: 0,
  /** Counts the changes to any session. */
  news: 0,
  /**
   * The calls that wait, by their session.
   * @type {Map<string, WaitingCall[]>}
   */
  waiting: new Map(),
};

/**
 * By session.
 * @type {Map<string, {take(frame: Frame): void, hear(frame: Frame): void}>}
 */
export const followers = new Map();

/** @param {Frame} frame */
function followerOf(frame) {
  return "sessionId" in frame ? followers.get(frame.sessionId ?? "") : undefined;
}

export const mux = new Socket("mux", {
  onOpen,
  onClose,
  onFrame: (frame) => followerOf(frame)?.take(frame),
});

const host = new Socket("host", {
  onOpen() {
    connection.waiting = new Map();
    onOpen();
  },
  onClose,
  onFrame(frame) {
    // Only a new socket is told again which calls wait.
    if (frame.type === "host/reset") host.reconnect();
    if (frame.type === "host/session-waiting" && frame.calls.length > 0)
      connection.waiting.set(frame.sessionId, frame.calls);
    else if (frame.type === "host/session-waiting" || frame.type === "host/session-removed")
      connection.waiting.delete(frame.sessionId);
    connection.news += 1;
    followerOf(frame)?.hear(frame);
    changed();
  },
});

function onOpen() {
  if (!mux.isOpen || !host.isOpen) return;
  connection.status = "online";
  connection.epoch += 1;
  changed();
}

/** A browser does not say why a socket was refused, so a call finds out whether it was the token. */
async function onClose() {
  // The call may hang, so what is known already is shown first.
  if (connection.status !== "signed-out") connection.status = "offline";
  changed();
  const failure = await call("session.list", { limit: 1 }).catch((error) => error);
  if (mux.isOpen && host.isOpen) return;
  connection.status = codeOf(failure) === "unauthorized" ? "signed-out" : "offline";
  changed();
}
