// A WebSocket that comes back by itself.

import { abandonCalls } from "./rpc.js";
import { token } from "./token.js";

const LONGEST_RETRY_MS = 2000;
/** Three of the service's default heartbeats. A socket can die without ever saying so. */
const SILENCE_MS = 45_000;

export class Socket {
  /** @type {WebSocket | undefined} */
  #socket;
  #retryMs = 100;
  #watchdog = 0;

  /**
   * @param {string} name
   * @param {{onOpen(): void, onClose(): void, onFrame(frame: Frame): void}} listener
   */
  constructor(name, listener) {
    this.url = new URL(`api/events.${name}`, location.href.replace(/^http/, "ws"));
    this.listener = listener;
    this.#connect();
  }

  get isOpen() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  /**
   * Dropped while the socket is down; `onOpen` is the place to say it again.
   * @param {object} message
   */
  send(message) {
    if (this.isOpen) this.#socket?.send(JSON.stringify(message));
  }

  #connect() {
    // A browser can set no header on a socket.
    this.url.searchParams.set("token", token());
    const socket = (this.#socket = new WebSocket(this.url));
    this.#feedWatchdog();
    socket.onopen = () => {
      this.#retryMs = 100;
      this.listener.onOpen();
    };
    socket.onclose = () => this.reconnect();
    socket.onmessage = ({ data }) => {
      this.#feedWatchdog();
      try {
        const frame = JSON.parse(data);
        if (frame.type !== "heartbeat") this.listener.onFrame(frame);
      } catch (error) {
        console.warn("dsh: dropped a malformed frame:", error);
      }
    };
  }

  #feedWatchdog() {
    clearTimeout(this.#watchdog);
    this.#watchdog = window.setTimeout(() => {
      abandonCalls();
      this.reconnect();
    }, SILENCE_MS);
  }

  reconnect() {
    clearTimeout(this.#watchdog);
    if (this.#socket) Object.assign(this.#socket, { onclose: null, onmessage: null }).close();
    this.listener.onClose();
    setTimeout(() => this.#connect(), this.#retryMs);
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
  }
}
