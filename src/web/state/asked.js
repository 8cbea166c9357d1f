// What the service says to a method, for as long as a view keeps asking.

import { call } from "../service/rpc.js";
import { inUse } from "./changes.js";
import { connection } from "./connection.js";
import { Reading } from "./reading.js";

/** A busy service has news all the time, so a read that it finds hard is made less often. */
const restMs = (/** @type {number} */ tookMs) => Math.max(100, 4 * tookMs);

/** @template Value */
export class Asked extends Reading {
  /** @type {Value | undefined} */
  value;

  /** @param {() => Promise<Value>} read */
  constructor(read) {
    super(async () => (this.value = await read()), restMs);
  }

  /** @param {unknown[]} inputs */
  follow(...inputs) {
    // Until the sockets are open, a change just after the read would go unheard.
    if (connection.status !== "connecting") super.follow(connection.epoch, ...inputs);
    return this;
  }
}

/**
 * @template {keyof Values} Method
 * @param {Method} method
 * @param {Payloads[Method]} payload
 * @param {unknown[]} inputs it is asked again when one of these changes, and after a reconnection
 */
export function ask(method, payload, ...inputs) {
  const key = `${method} ${JSON.stringify(payload)}`;
  return inUse(key, () => new Asked(() => call(method, payload))).follow(...inputs);
}
