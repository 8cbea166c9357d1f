// What the session waits on: tool calls that need the user, and prompts in the queue.

import { callArguments } from "./blocks.js";
import { button, find, h } from "./dom.js";
import { call } from "./rpc.js";

export class WaitingList {
  /**
   * Elements are kept, so that a half-typed result survives a change to the others.
   * @type {Map<string, HTMLElement>}
   */
  #elements = new Map();

  /** @param {string} sessionId */
  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  /** @param {Waiting} waiting */
  paint({ calls, prompts }) {
    const wanted = new Map([
      ...calls.map((waiting) => /** @type {const} */ ([waiting.callId, () => this.#call(waiting)])),
      ...prompts.map(
        (waiting) => /** @type {const} */ ([waiting.promptId, () => this.#prompt(waiting)]),
      ),
    ]);
    for (const [key, element] of this.#elements) {
      if (!wanted.has(key) && this.#elements.delete(key)) element.remove();
    }
    for (const [key, build] of wanted) {
      if (!this.#elements.has(key))
        this.#elements.set(key, find("div", "waiting").appendChild(build()));
    }
  }

  /** @param {WaitingCall} waiting */
  #call({ callId, name, arguments: text, needs }) {
    const { sessionId } = this;
    const result = h("textarea", {
      rows: 2,
      placeholder: "Answer it by hand",
      ariaLabel: `Result of ${name}`,
    });
    /** @param {boolean} approved */
    const decide = (approved) => () => call("session.approve", { sessionId, callId, approved });
    const answer = () =>
      call("session.toolResult", {
        sessionId,
        callId,
        content: [{ type: "text", text: result.value }],
      });
    const [question, controls] =
      needs === "approval"
        ? [
            " wants to run.",
            [button("Allow", decide(true), "primary"), button("Deny", decide(false))],
          ]
        : [" is waiting for its result.", [result, button("Send result", answer)]];
    return h(
      "div",
      "ask",
      h("p", "", h("b", "", name), question),
      callArguments(text),
      h("div", "row", ...controls),
    );
  }

  /** @param {Waiting["prompts"][number]} waiting */
  #prompt({ promptId, mode, preview }) {
    const withdraw = () => call("session.withdraw", { sessionId: this.sessionId, promptId });
    const label = mode === "steer" ? "Steering" : "Queued";
    return h(
      "div",
      "row queued",
      h("b", "", label),
      h("span", "clipped grow", preview),
      button("Withdraw", withdraw, "quiet"),
    );
  }
}
