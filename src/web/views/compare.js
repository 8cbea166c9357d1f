// One step beside its reruns. Each rerun is a fork, which the URL names.

import { explainEnding, isAttempt, itemAt } from "../log/events.js";
import { explain } from "../service/errors.js";
import { call } from "../service/rpc.js";
import { go, place } from "../state/place.js";
import { sessionOf } from "../state/session.js";
import { blockElements } from "./blocks.js";
import { actsOnce, find, h, linkTo, remark } from "./dom.js";
import { draw, drawEach, show } from "./draw.js";
import { timesOf } from "./inspector.js";
import { drawLive } from "./live.js";
import { offered, routeOptions } from "./models.js";

/** @typedef {import("../state/session.js").Session} Session */

const choice = find("select", "rerun-model");

/** @param {Session} session */
export function drawCompare(session) {
  const { seq = -1 } = place;
  const forks = [...new Set(place.text("with")?.split(" "))].filter((id) => id !== session.id);
  const { routes } = offered();
  draw(choice, [JSON.stringify(routes)], () => [
    h("option", { value: "{}" }, "The same model"),
    ...routeOptions(routes),
  ]);
  actsOnce(find("button", "rerun"), "retry", async () => {
    const from = place;
    const { sessionId } = await call("session.rerun", {
      sessionId: session.id,
      seq,
      ...JSON.parse(choice.value),
    });
    if (place === from)
      go({ session: session.id, view: "compare", seq, with: [...forks, sessionId].join(" ") });
  });
  const running = forks.filter((id) => sessionOf(id).isRunning);
  const stopAll = () =>
    Promise.all(running.map((sessionId) => call("session.cancel", { sessionId })));
  show(actsOnce(find("button", "stop-reruns"), "stop", stopAll), running.length > 0);
  const build = () => h("div", "column", h("div", ""), h("div", ""));
  const columns = drawEach(
    find("div", "columns"),
    [session.id, ...forks].map((key) => ({ key, build })),
  );
  drawColumn(columns[0], session, { name: "Original", answer: itemAt(session.briefs, seq) });
  forks.map(sessionOf).forEach((fork, at) => {
    const { answer, ending } = rerunIn(fork.briefs);
    drawColumn(columns[at + 1], fork, { name: "Rerun", answer, ending });
    drawLive(
      /** @type {HTMLElement} */ (columns[at + 1].lastChild),
      ending ? undefined : fork.live?.fold,
    );
  });
}

/**
 * It is the fork's first turn of its own.
 * @param {Brief[]} briefs
 */
function rerunIn(briefs) {
  const own = briefs.slice(briefs.findLastIndex(({ type }) => type === "session/end-seed"));
  const start = own.findIndex(({ type }) => type === "turn/start");
  const turn = start < 0 ? [] : own.slice(start);
  const ending = turn.find(({ type }) => type === "turn/end");
  return {
    ending,
    answer: turn.findLast((it) => isAttempt(it) && it.seq < (ending?.seq ?? Infinity)),
  };
}

/**
 * @param {HTMLElement} column
 * @param {Session} session
 * @param {{name: string, answer?: Brief, ending?: Brief}} step
 */
function drawColumn(column, session, { name, answer, ending }) {
  const { id, contents, attempts, details, error } = session;
  const [content, attempt] = [
    answer && contents.highlighted(answer.seq),
    itemAt(attempts, answer?.seq),
  ];
  const reason = ending && contents.of(ending.seq)?.event.data?.reason;
  const model = content?.model ?? (name === "Rerun" ? details.value?.settings.model : undefined);
  const times = attempt?.startedAt === undefined ? "" : timesOf(attempt);
  draw(column.children[0], [content, times, reason, model, error], () => {
    if (session.isGone) return [h("h2", "", name), remark("It has been deleted.")];
    const here = { session: id, seq: answer?.seq };
    return [
      h(
        "div",
        "row",
        h("h2", "grow clipped", model ? `${name}: ${model}` : name),
        linkTo({ ...here, view: "trajectory" }, "button quiet", "Tokens"),
        linkTo(here, "button quiet", "Chat"),
      ),
      remark(times),
      content && h("article", "message assistant", ...blockElements(content)),
      reason && remark(explainEnding(reason), reason.kind === "error"),
      Boolean(error) && remark(explain(error), true),
    ];
  });
}
