// The way to a session: its search box and filters, above either the sessions or what a search found.

import { explain } from "../service/errors.js";
import { ask } from "../state/asked.js";
import { changed } from "../state/changes.js";
import { connection } from "../state/connection.js";
import { place } from "../state/place.js";
import { button, find, h } from "./dom.js";
import { draw, drawEach, drawText } from "./draw.js";
import { hitParts, sessionParts } from "./listing.js";

const [PAGE, MOST] = [100, 1000];
/** A search may read the whole store, so it waits for a pause in typing. */
const TYPING_MS = 200;

const form = find("form", "finder");
const box = find("input", "query");
const scope = find("select", "scope");
const list = find("ul", "sessions");

let wanted = readForm();
let limit = PAGE;
let typing = 0;

function readForm() {
  const data = new FormData(form);
  const text = (/** @type {string} */ name) => String(data.get(name) ?? "").trim() || undefined;
  /** @param {string} name @param {string} time */
  const onDay = (name, time) => Date.parse(`${text(name)}T${time}`) || undefined;
  const filter = {
    kind: /** @type {Info["kind"] | undefined} */ (text("kind")),
    model: text("model"),
    user: text("user"),
    cwd: text("cwd"),
    updatedAfter: onDay("from", "00:00"),
    updatedBefore: onDay("until", "23:59:59.999"),
  };
  return { query: text("query"), scope: scope.value, regex: data.has("regex"), filter };
}

function takeForm() {
  clearTimeout(typing);
  [wanted, limit] = [readForm(), PAGE];
  changed();
}

form.addEventListener("input", () => {
  clearTimeout(typing);
  typing = window.setTimeout(takeForm, scope.value === "titles" ? 0 : TYPING_MS);
});
form.addEventListener("reset", () => setTimeout(takeForm));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (scope.value === "titles") scope.value = "text";
  takeForm();
});

/** @param {boolean} isOpen on a narrow screen, where the sidebar covers the conversation */
export function setListing(isOpen) {
  document.body.classList.toggle("listing", isOpen);
  find("button", "menu").ariaExpanded = String(isOpen);
}

find("button", "menu").onclick = () => setListing(!document.body.classList.contains("listing"));
find("nav", "sidebar").onclick = ({ target }) => {
  if (target instanceof Element && target.closest("a")) setListing(false);
};
find("button", "find").onclick = () => startSearch("session");

/** @param {"text" | "session"} where */
export function startSearch(where) {
  scope.value = where;
  setListing(true);
  box.select();
  box.focus();
  takeForm();
}

export function drawSidebar() {
  const { query, scope: where, regex, filter } = wanted;
  const chosen = Object.values(filter).filter(Boolean).length;
  drawText(find("span", "filter-count"), chosen > 0 ? ` (${chosen})` : "");
  if (where === "titles" || query === undefined) {
    const listing = ask("session.list", { ...filter, query, limit }, connection.news);
    const empty = query || chosen > 0 ? "No session matches." : "No sessions yet.";
    drawList(listing, sessionParts, query ? `${empty} Enter searches the text.` : empty);
    suggest(listing.value?.items ?? []);
  } else if (where === "session" && place.session === undefined) {
    drawList({ value: { items: [] }, error: undefined }, () => [], "Open a session to search it.");
  } else {
    const within = where === "session" ? { sessionId: place.session } : filter;
    const found = ask("session.search", { ...within, query, regex, limit }, connection.news);
    drawList(found, (hits) => hitParts(hits, query, regex), "Nothing was found.");
  }
}

/**
 * @template Item
 * @param {{value: {items: Item[], nextCursor?: string} | undefined, error: unknown}} asked
 * @param {(items: Item[]) => Part[]} partsOf
 * @param {string} empty
 */
function drawList({ value, error }, partsOf, empty) {
  // Until the answer comes, the last one stays, dimmed.
  list.ariaBusy = !value && !error ? "true" : null;
  if (list.ariaBusy) return;
  const isExplained = value && connection.status !== "online";
  const hasMore = value?.nextCursor !== undefined;
  const text =
    error && !isExplained
      ? explain(error)
      : value?.items.length === 0
        ? empty
        : hasMore && limit === MOST
          ? "Narrow it down to see more."
          : "";
  const more = () => (limit = Math.min(limit + 3 * PAGE, MOST));
  const build = () => h("li", "remark", text || (hasMore && button("Show more", more, "quiet")));
  drawEach(list, [...partsOf(value?.items ?? []), { key: list, inputs: [text, hasMore], build }]);
}

/** @type {Record<string, Set<string>>} */
const seen = { models: new Set(), users: new Set(), projects: new Set() };

/** @param {Info[]} sessions */
function suggest(sessions) {
  for (const { models = [], user, cwd } of sessions) {
    models.forEach((model) => seen.models.add(model));
    if (user) seen.users.add(user);
    if (cwd) seen.projects.add(cwd);
  }
  for (const [id, values] of Object.entries(seen))
    draw(find("datalist", id), [values.size], () =>
      [...values].map((value) => h("option", { value })),
    );
}
