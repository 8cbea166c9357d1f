// One attempt: its tokens, or its request.

import { explainFailure } from "../log/events.js";
import { timed } from "../log/tokens.js";
import { explain } from "../service/errors.js";
import { isReadOnly } from "../service/rpc.js";
import { ask } from "../state/asked.js";
import { inUse } from "../state/changes.js";
import { place } from "../state/place.js";
import { find, h, linkTo, remark, tabs } from "./dom.js";
import { draw, isOutdated, show } from "./draw.js";
import { Player } from "./player.js";
import { drawRequest } from "./request.js";
import { duration, several } from "./words.js";

/** @typedef {import("../state/session.js").Session} Session */

const panel = find("aside", "inspector");
const body = find("div", "inspected");

/** @param {Session} session @param {AttemptStats | undefined} attempt */
export function drawInspector(session, attempt) {
  const isNew = isOutdated(panel, [session, attempt?.seq]);
  if (!show(panel, attempt) || !attempt) return;
  const { seq, turn, step, outcome, failure } = attempt;
  const here = { session: session.id, view: "trajectory", seq };
  const isRequest = place.text("tab") === "request" && !isReadOnly;
  draw(find("div", "inspector-head"), [session, seq, isRequest], () => [
    h(
      "div",
      "row",
      h("h2", "grow", `Turn ${turn}, step ${step}: ${outcome}`),
      linkTo({ ...here, tab: "none" }, "button quiet", "Close"),
    ),
    failure && remark(explainFailure(failure), true),
    !isReadOnly &&
      tabs("Parts of the attempt", [
        ["Tokens", here, !isRequest],
        ["Request", { ...here, tab: "request" }, isRequest],
        ["Rerun", { ...here, view: "compare" }, false],
      ]),
  ]);
  if (isNew && !(document.activeElement instanceof HTMLInputElement)) panel.focus();
  if (isRequest) drawRequest(body, session, attempt);
  else drawTokens(session, attempt);
}

/**
 * Every time here counts from the attempt's own request.
 * @param {AttemptStats} attempt
 */
export function timesOf({ deltas, firstTokenMs, durationMs }) {
  const first = typeof firstTokenMs === "number" && `first after ${duration(firstTokenMs)}`;
  return [several(deltas, "token"), first, `end after ${duration(durationMs)}`]
    .filter(Boolean)
    .join(" · ");
}

/** @param {Session} session @param {AttemptStats} attempt */
function drawTokens({ id: sessionId, details }, attempt) {
  const { seq, startedAt, durationMs } = attempt;
  if (startedAt === undefined || durationMs === undefined) {
    const parent = details.value?.parentSessionId;
    return draw(body, [parent], () => [
      remark("This answer was copied here as text, without its tokens."),
      parent && linkTo({ session: parent, view: "trajectory" }, "", "Look in the original session"),
    ]);
  }
  const { value, error } = ask("session.replay", { sessionId, seq });
  if (!value) return draw(body, [error, seq], () => [remark(error ? explain(error) : "", true)]);
  const player = inUse(
    `player ${sessionId} ${seq} ${startedAt}`,
    () => new Player(timed(value.stream, startedAt, durationMs)),
  );
  draw(body, [player], () => [remark(timesOf(attempt)), ...player.elements]);
}
