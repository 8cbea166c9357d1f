// Every event of a session, under its timeline and beside the inspector.

import {
  explainEnding,
  explainFailure,
  explainRetry,
  isAttempt,
  itemAt,
  positionOf,
  preview,
} from "../log/events.js";
import { changed, inUse } from "../state/changes.js";
import { place } from "../state/place.js";
import { blockElements, json } from "./blocks.js";
import { find, folded, h, linkTo } from "./dom.js";
import { drawEach, isOutdated } from "./draw.js";
import { drawInspector } from "./inspector.js";
import { LongList } from "./long-list.js";
import { drawTimeline } from "./timeline.js";
import { duration, several } from "./words.js";

/** @typedef {import("../state/session.js").Session} Session */

const ROW_PX = 25;
const GIST_CHARS = 240;

const pane = find("div", "event-pane");
const list = new LongList(pane, find("ol", "events"), ROW_PX);
/** @type {object | undefined} */
let arrived;

/** @param {Session} session */
export function drawTrajectory(session) {
  if (isOutdated(pane, [session])) list.reset();
  const { briefs } = session;
  const selected =
    place.seq === undefined ? undefined : (briefs[positionOf(briefs, place.seq)] ?? briefs.at(-1));
  const unfinished = unfinishedOf(session);
  drawTimeline(session, unfinished, selected?.seq);
  drawInspector(
    session,
    place.text("tab") === "none" ? undefined : itemAt(session.attempts, selected?.seq),
  );
  if (pane.clientHeight === 0) return;
  if (session.isLoaded && arrived !== place) {
    arrived = place;
    if (!selected) list.followEnd();
    else if (list.isInView(selected.seq)) list.hold();
    else list.reveal(selected.seq);
  }
  list.draw(
    briefs,
    (brief) => partOf(session, brief, brief === selected),
    () =>
      drawEach(
        find("ol", "unfinished"),
        unfinished.map((span) => unfinishedPart(session, span)),
      ),
  );
}

/** The time in whole seconds. While it is asked for, the page is drawn each second. */
function clock() {
  inUse("clock", () => {
    const timer = setInterval(changed, 1000);
    return { close: () => clearInterval(timer) };
  });
  return Math.ceil(Date.now() / 1000) * 1000;
}

/**
 * The answer in flight, and the calls that have no result yet.
 * @param {Session} session
 * @returns {import("../log/spans.js").Span[]}
 */
function unfinishedOf({ briefs, live, feed, isRunning }) {
  if (live) {
    const start = briefs[positionOf(briefs, live.afterSeq + 1) - 1]?.time ?? clock();
    return [
      {
        lane: "Model",
        seq: Infinity,
        start,
        end: clock(),
        kind: "assistant open",
        label: "Streaming",
      },
    ];
  }
  if (!isRunning && feed.waiting.calls.length === 0) return [];
  const step = briefs.slice(
    briefs.findLastIndex(({ type }) => type === "step/start" || type === "step/end"),
  );
  const calls = step.filter(
    (it) => it.type === "tool/call" && step.findLast(({ callId }) => callId === it.callId) === it,
  );
  return calls.map(({ seq, time, callId, label }) => {
    const needs = feed.waiting.calls.find((it) => it.callId === callId)?.needs;
    const doing = needs ? `waits for ${needs === "result" ? "its result" : needs}` : "is running";
    return {
      lane: "Tools",
      seq,
      start: time,
      end: clock(),
      kind: "tool open",
      label: `${label} ${doing}`,
    };
  });
}

/** @param {Session} session @param {import("../log/spans.js").Span} span @returns {Part} */
function unfinishedPart({ live }, { seq, kind, label, start, end }) {
  const [badge, text] = live ? ["streaming", preview(live.fold.blocks())] : ["waiting", label];
  const build = () =>
    h(
      "li",
      "",
      h("span", "seq", "…"),
      h("span", `badge ${kind}`, badge),
      h("span", "clipped grow", text),
      h("span", "inspect", duration(Math.max(0, end - start))),
    );
  return { key: seq, inputs: [text, end], build };
}

/** @param {Session} session @param {Brief} brief @param {boolean} isSelected @returns {Part | undefined} */
function partOf(session, brief, isSelected) {
  const { seq, type } = brief;
  const [content, attempt] = [session.contents.of(seq), itemAt(session.attempts, seq)];
  if (!content) return undefined;
  const build = () => {
    const [kind, gist] = describe(brief, content, attempt);
    const summary = [
      h("span", "seq", `${seq}`),
      h("span", `badge ${kind}`, kind === "event" ? type : kind),
      h("span", "clipped", gist.slice(0, GIST_CHARS)),
    ];
    const details = folded("grow", summary, () => [...blockElements(content), json(content.event)]);
    const inspect =
      isAttempt(brief) &&
      linkTo({ session: session.id, view: "trajectory", seq }, "inspect", measure(attempt));
    return h(
      "li",
      `${type === "turn/start" ? "turn" : ""} ${isSelected ? "selected" : ""}`,
      details,
      inspect,
    );
  };
  return { key: seq, inputs: [content, isSelected, attempt?.endMs], build };
}

/** @param {AttemptStats | undefined} attempt */
function measure(attempt) {
  if (attempt?.durationMs === undefined) return "Inspect";
  return `${several(attempt.deltas, "token")}, ${duration(attempt.durationMs)}`;
}

/**
 * An event's kind and its gist.
 * @param {Brief} brief
 * @param {Content} content
 * @param {AttemptStats | undefined} attempt
 */
function describe({ type, role }, { event, blocks }, attempt) {
  const { data } = event;
  if (role) return [role, preview(blocks)];
  switch (type) {
    case "assistant/attempt":
      return [
        "failed",
        attempt?.failure ? explainFailure(attempt.failure) : `Unfinished. ${preview(blocks)}`,
      ];
    case "tool/call":
      return ["call", `${data?.name} ${data?.arguments}`];
    case "compaction/summary":
      return ["summary", preview(blocks)];
    case "llm/retry":
      return ["event", explainRetry(event)];
    case "request/notice":
      return ["event", `${data?.message}`];
    case "turn/end":
      return ["event", explainEnding(data?.reason) || "Completed."];
    default:
      return ["event", JSON.stringify(data ?? null)];
  }
}
