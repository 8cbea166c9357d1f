// The conversation: its transcript, the answer in flight, and what waits.

import { itemAt, positionOf } from "../log/events.js";
import { linesOf, withoutTakenBack } from "../log/transcript.js";
import { isReadOnly } from "../service/rpc.js";
import { changed, memo } from "../state/changes.js";
import { go, place } from "../state/place.js";
import { button, find, h } from "./dom.js";
import { isOutdated, show } from "./draw.js";
import { highlight, matcher, rangesIn } from "./highlight.js";
import { drawLive } from "./live.js";
import { LongList } from "./long-list.js";
import { messageElement } from "./messages.js";

/** @typedef {import("../state/session.js").Session} Session */
/** @typedef {import("../log/transcript.js").Line} Line */

const GUESS_PX = 90;
/** A result is looked for among so many events before it. */
const CALL_REACH = 200;
/** @type {Brief[]} */
const NO_BRIEFS = [];

const scroller = find("section", "chat");
const transcript = find("div", "transcript");
const latest = find("button", "latest");
const list = new LongList(scroller, transcript, GUESS_PX);
const [allLines, presentLines] = [memo(linesOf), memo(withoutTakenBack)];

let showsTakenBack = false;
/**
 * The last visit that the view has moved for, and the last whose match it has moved to.
 * @type {{arrived?: object, matched?: object}}
 */
const visits = {};

latest.onclick = () =>
  place.text("edit") || isReadOnly ? list.followEnd() : go({ session: place.session });

/**
 * @param {Session | undefined} session
 * @param {() => void} drawBelow what follows the answer in flight
 */
export function drawChat(session, drawBelow = () => {}) {
  if (isOutdated(scroller, [session])) {
    list.reset();
    showsTakenBack = false;
  }
  const all = allLines(session?.briefs ?? NO_BRIEFS);
  const sought =
    place.seq === undefined ? undefined : (all[positionOf(all, place.seq)] ?? all.at(-1));
  if (session?.isLoaded && visits.arrived !== place) arrive(sought);
  const lines = showsTakenBack ? all : presentLines(all);
  const lastEnding = all.findLast(({ brief }) => brief.type === "turn/end");
  scroller.classList.toggle("running", session?.isRunning ?? false);
  list.draw(
    lines,
    (line) => session && partOf(session, line, line === sought, line === lastEnding),
    () => {
      drawLive(find("div", "live"), session?.live?.fold);
      drawBelow();
    },
  );
  markMatches(session, sought);
  show(latest, list.isAwayFromEnd);
}

/** @param {Line | undefined} sought */
function arrive(sought) {
  visits.arrived = place;
  showsTakenBack ||= sought?.isTakenBack ?? false;
  if (!sought && isReadOnly) list.reveal(0);
  else if (!sought) list.followEnd();
  else if (!place.text("edit")) list.reveal(sought.seq);
}

/**
 * @param {Session} session
 * @param {Line} line
 * @param {boolean} isSelected
 * @param {boolean} isLastEnding
 * @returns {Part | undefined}
 */
function partOf(session, { seq, brief, isTakenBack }, isSelected, isLastEnding) {
  const content = session.contents.highlighted(seq);
  if (!content) return undefined;
  const attempt = itemAt(session.attempts, seq);
  const look = {
    session: session.id,
    isSought: isSelected && place.text("find") !== undefined,
    canRework: !isReadOnly && !isTakenBack,
    isLastEnding,
    hasTokens: attempt?.deltas !== 0,
    toolName: brief.role === "tool" ? nameOfTool(session.briefs, brief) : undefined,
  };
  const build = () => {
    const className = `line ${isTakenBack ? "taken-back" : ""} ${isSelected ? "selected" : ""}`;
    return h(
      "div",
      className,
      brief.rewinds && versionsSwitch(seq),
      messageElement(brief, content, look),
    );
  };
  const inputs = [content, isSelected, brief.rewinds && showsTakenBack, ...Object.values(look)];
  return { key: seq, inputs, build };
}

/** @param {Brief[]} briefs @param {Brief} result */
function nameOfTool(briefs, { seq, callId }) {
  const at = positionOf(briefs, seq);
  const before = briefs.slice(Math.max(0, at - CALL_REACH), at);
  return before.findLast((it) => it.type === "tool/call" && it.callId === callId)?.label;
}

/** @param {number} seq of the retry that it stands at */
function versionsSwitch(seq) {
  const toggle = () => {
    showsTakenBack = !showsTakenBack;
    // What was taken back is above the switch, and must come into view.
    list.reveal(seq, -scroller.clientHeight / 2);
    changed();
  };
  const element = button("Earlier versions", toggle, "quiet");
  element.ariaPressed = String(showsTakenBack);
  return element;
}

/** @param {Session | undefined} session @param {Line | undefined} sought */
function markMatches(session, sought) {
  const element = transcript.querySelector(".selected");
  if (!isOutdated(transcript, [element, place])) return;
  const query = place.text("find");
  const pattern = query && matcher(query, place.text("regex") !== undefined);
  const ranges = element && pattern ? rangesIn(element, pattern) : [];
  highlight("in-chat", ranges);
  if (!element || !sought || !pattern || visits.matched === place) return;
  visits.matched = place;
  const { top, height } = element.getBoundingClientRect();
  // A match in a formula, or across Markdown's marks, is not in the text that is shown.
  const source =
    session?.contents
      .of(sought.seq)
      ?.blocks.map((it) => it.text ?? it.arguments)
      .join("") ?? "";
  const guess = (height * source.search(pattern)) / Math.max(1, source.length);
  const depth = ranges.length > 0 ? ranges[0].getBoundingClientRect().top - top : guess;
  if (depth > scroller.clientHeight / 2) list.reveal(sought.seq, depth - scroller.clientHeight / 3);
}
