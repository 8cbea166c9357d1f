// A read from the service that is made again whenever what it depends on has changed.

import { mayPass } from "../service/errors.js";
import { areSame, changed, pause } from "./changes.js";

const RETRY_MS = 2000;

export class Reading {
  /**
   * Why the last read failed. It goes with the next one that works.
   * @type {unknown}
   */
  error;
  /** @type {unknown[] | undefined} */
  #inputs;
  #isBusy = false;
  #isClosed = false;
  #isDue = false;

  /**
   * @param {() => Promise<unknown>} read
   * @param {(tookMs: number) => number} restMs the pause before it may run again
   */
  constructor(read, restMs = () => 0) {
    this.read = read;
    this.restMs = restMs;
  }

  close() {
    this.#isClosed = true;
  }

  /** @param {unknown[]} inputs */
  follow(...inputs) {
    if (areSame(this.#inputs, inputs)) return;
    this.#inputs = inputs;
    this.again();
  }

  async again() {
    this.#isDue = true;
    if (this.#isBusy) return;
    this.#isBusy = true;
    while (this.#isDue && !this.#isClosed) {
      this.#isDue = false;
      const started = performance.now();
      this.error = await this.read().then(
        () => undefined,
        (error) => error,
      );
      changed();
      await pause(this.error ? 0 : this.restMs(performance.now() - started));
    }
    this.#isBusy = false;
    if (mayPass(this.error)) setTimeout(() => this.error && this.again(), RETRY_MS);
  }
}
