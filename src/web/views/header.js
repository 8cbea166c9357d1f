// The title, the way between a session's views and within them, and the session's figures.

import { notify } from "../state/actions.js";
import { go, place } from "../state/place.js";
import { find, h, linkTo, tabs } from "./dom.js";
import { draw, drawText, show } from "./draw.js";
import { amount, duration, several } from "./words.js";

/** @typedef {import("../state/session.js").Session} Session */

const VIEW_TITLES = new Map([
  ["chat", "New session"],
  ["overview", "Overview"],
  ["attempts", "Attempts"],
]);

const jump = find("form", "jump");
const target = find("input", "jump-target");

/** @param {Session | undefined} session */
export function titleOf(session) {
  if (!session) return VIEW_TITLES.get(place.view) ?? "";
  if (session.isGone) return "No such session";
  return session.details.value ? (session.details.value.title ?? "Untitled") : "…";
}

/** @param {Session | undefined} session */
export function drawHeader(session) {
  drawText(find("h1", "title"), titleOf(session));
  if (document.title !== `${titleOf(session)} · dsh`) document.title = `${titleOf(session)} · dsh`;
  const present = session?.isGone ? undefined : session;
  const { parentSessionId: parent, kind } = present?.details.value ?? {};
  draw(find("span", "parent"), [parent], () => [
    parent && linkTo({ session: parent }, "remark", kind === "fork" ? "Forked from" : "Parent"),
  ]);
  const counted = present?.figures.counted;
  draw(find("p", "figures"), [counted], () => (present ? describe(present) : []));
  show(find("div", "session-controls"), present);
  if (!present) return;
  const here = { session: present.id, seq: place.seq };
  draw(find("div", "views"), [place, present], () => [
    tabs("Views", [
      ["Chat", here, place.view === "chat"],
      ["Trajectory", { ...here, view: "trajectory" }, place.view === "trajectory"],
    ]),
  ]);
  jump.onsubmit = (event) => {
    event.preventDefault();
    jumpIn(present, target.value.trim());
  };
}

/** @param {Session} session @param {string} wanted a turn, or `#` and a seq */
function jumpIn({ id, briefs }, wanted) {
  const number = Number(wanted.replace("#", ""));
  const starts = briefs.filter(({ type }) => type === "turn/start");
  const lastSeq = briefs.at(-1)?.seq ?? -1;
  const seq = wanted.startsWith("#") ? number : starts.find(({ turn }) => turn === number)?.seq;
  if (seq === undefined || seq > lastSeq)
    return notify(`This session ends at turn ${starts.at(-1)?.turn ?? 0}, #${lastSeq}.`, "info");
  go({ session: id, view: place.view === "trajectory" ? place.view : undefined, seq });
}

/** @param {Session} session */
function describe({ briefs, figures }) {
  const { totals } = figures.counted;
  if (!(totals.steps > 0)) return [];
  const prompt = totals.inputTokens + totals.cacheReadTokens + totals.cacheWriteTokens;
  const turns = briefs.filter(({ type }) => type === "turn/start").length;
  const all = [
    `${several(turns, "turn")}, ${several(totals.steps, "step")}`,
    totals.llmMs > 0 && `model ${duration(totals.llmMs)}`,
    totals.ttftSteps > 0 && `first token ${duration(totals.ttftMs / totals.ttftSteps)}`,
    totals.firstTextSteps > 0 &&
      `first text ${duration(totals.firstTextMs / totals.firstTextSteps)}`,
    totals.decodeMs > 0 && `${Math.round((1000 * totals.decodeTokens) / totals.decodeMs)} tokens/s`,
    prompt + totals.outputTokens > 0 && `${amount(prompt)} in, ${amount(totals.outputTokens)} out`,
    prompt > 0 && `cache hits ${Math.round((100 * totals.cacheReadTokens) / prompt)}%`,
  ];
  return all.map((figure) => figure && h("span", "", figure));
}
