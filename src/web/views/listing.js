// The rows of the sidebar: sessions under their parents, or the places that a search found.

import { connection } from "../state/connection.js";
import { place } from "../state/place.js";
import { button, h, linkTo } from "./dom.js";
import { matcher } from "./highlight.js";
import { moment } from "./words.js";

const KINDS = { chat: "", fork: "Fork", subagent: "Sub-agent", recorded: "Recorded" };
const DEEPEST_INDENT = 4;

/** @type {Set<string>} */
const collapsed = new Set();

/**
 * Each session under its parent, if that is listed too. A family is where its newest member would be.
 * @param {Info[]} sessions
 */
function tree(sessions) {
  const byId = new Map(sessions.map((info) => [info.sessionId, info]));
  const children = Map.groupBy(sessions, (info) => info.parentSessionId);
  /** @type {{info: Info, depth: number, hasChildren: boolean}[]} */
  const rows = [];
  const placed = new Set();
  /** @param {Info} info @param {number} depth @param {boolean} isHidden */
  const add = (info, depth, isHidden) => {
    if (placed.has(info)) return;
    placed.add(info);
    const own = children.get(info.sessionId) ?? [];
    const mustShow = info.sessionId === place.session || connection.waiting.has(info.sessionId);
    if (!isHidden || mustShow) rows.push({ info, depth, hasChildren: own.length > 0 });
    for (const child of own) add(child, depth + 1, isHidden || collapsed.has(info.sessionId));
  };
  for (const info of sessions) {
    // A set, since imported logs may name each other as parents.
    const line = new Set([info]);
    for (const each of line) line.add(byId.get(each.parentSessionId ?? "") ?? each);
    add([...line].at(-1) ?? info, 0, false);
  }
  return rows;
}

/** @param {Info} info */
function stateOf({ sessionId, running, damaged }) {
  const calls = connection.waiting.get(sessionId);
  if (calls?.some(({ needs }) => needs === "approval")) return "Waits for approval";
  if (calls) return "Waits for a result";
  return running ? "Running…" : damaged ? "Damaged" : "";
}

/** @param {Info[]} sessions @returns {Part[]} */
export function sessionParts(sessions) {
  return tree(sessions).map(({ info, depth, hasChildren }) => {
    const { sessionId, title = "Untitled", kind, updatedAt, user } = info;
    const [state, isCurrent, isOpen] = [
      stateOf(info),
      sessionId === place.session,
      !collapsed.has(sessionId),
    ];
    const build = () => {
      const about = [KINDS[kind], user, !state && moment(updatedAt)].filter(Boolean).join(" · ");
      const mark = state && h("b", connection.waiting.has(sessionId) ? "waits" : "", state);
      const anchor = linkTo(
        { session: sessionId },
        "grow",
        heading(title),
        h("small", "clipped", mark, mark && about && " · ", about),
      );
      anchor.ariaCurrent = isCurrent ? "page" : null;
      const toggle = button(
        "›",
        () => collapsed.delete(sessionId) || collapsed.add(sessionId),
        "quiet",
      );
      Object.assign(toggle, { ariaLabel: `Sessions under ${title}`, ariaExpanded: String(isOpen) });
      return h("li", `row depth${Math.min(depth, DEEPEST_INDENT)}`, anchor, hasChildren && toggle);
    };
    const inputs = [title, kind, user, state || updatedAt, isCurrent, depth, hasChildren, isOpen];
    return { key: sessionId, inputs, build };
  });
}

/** @param {string} title */
function heading(title) {
  return h("span", { className: "clipped", dir: "auto" }, title);
}

/**
 * @param {Schemas["SearchHit"][]} hits
 * @param {string} query
 * @param {boolean} isRegex
 * @returns {Part[]}
 */
export function hitParts(hits, query, isRegex) {
  return hits.map((hit) => {
    const { sessionId: session, seq, title = "Untitled", excerpt, role, time } = hit;
    const isCurrent = place.session === session && place.seq === seq;
    const build = () => {
      const { index = 0, 0: found = "" } = matcher(query, isRegex)?.exec(excerpt) ?? {};
      const text = [
        excerpt.slice(0, index),
        found && h("mark", "", found),
        excerpt.slice(index + found.length),
      ];
      const anchor = linkTo(
        { session, seq, find: query, regex: isRegex ? "true" : undefined },
        "hit",
        heading(title),
        h("span", { className: "excerpt", dir: "auto" }, ...text),
        h("small", "", `${hit.in === "text" ? role : hit.in} · #${seq} · ${moment(time)}`),
      );
      anchor.ariaCurrent = isCurrent ? "location" : null;
      return h("li", "", anchor);
    };
    return { key: `${seq} ${session}`, inputs: [title, excerpt, query, isRegex, isCurrent], build };
  });
}
