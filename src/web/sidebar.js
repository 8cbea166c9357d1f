// The list of sessions.

import { button, find, h, link, oneAtATime } from "./dom.js";
import { call } from "./rpc.js";

const PAGE = 100;
const MOST = 1000;
const list = find("ul", "sessions");
const filter = find("input", "filter");
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export class Sidebar {
  /** @type {Values["session.list"]} */
  #listing = { items: [] };
  #limit = PAGE;
  /** @type {string | undefined} */
  #current;
  refresh = oneAtATime(async () => {
    this.#listing = await call("session.list", { limit: this.#limit, query: filter.value.trim() });
    this.#paint();
  });

  constructor() {
    filter.oninput = this.refresh;
    find("button", "menu").onclick = () =>
      this.#setOpen(!document.body.classList.contains("listing"));
    find("nav", "sidebar").onclick = ({ target }) =>
      target instanceof Element && target.closest("a") && this.#setOpen(false);
  }

  /** @param {string | undefined} sessionId */
  select(sessionId) {
    this.#current = sessionId;
    this.#paint();
  }

  /** @param {boolean} open on a narrow screen, where the list covers the conversation */
  #setOpen(open) {
    document.body.classList.toggle("listing", open);
    find("button", "menu").ariaExpanded = String(open);
  }

  #paint() {
    const { items, nextCursor } = this.#listing;
    const focused = list.querySelector("a:focus")?.getAttribute("href");
    const more = () => {
      this.#limit = Math.min(this.#limit + 3 * PAGE, MOST);
      return this.refresh();
    };
    const empty = items.length === 0 && (filter.value ? "No session matches." : "No sessions yet.");
    const ending =
      nextCursor &&
      (this.#limit < MOST ? button("Show more", more, "quiet") : "Filter to find older sessions.");
    list.replaceChildren(
      ...items.map((item) => h("li", "", this.#row(item))),
      h("li", "remark", empty || ending),
    );
    [...list.querySelectorAll("a")].find((row) => row.getAttribute("href") === focused)?.focus();
  }

  /** @param {Info} summary */
  #row({ sessionId, title, updatedAt, running, damaged }) {
    const date = new Date(updatedAt);
    const state = running
      ? "Running…"
      : damaged
        ? "Damaged"
        : Number.isNaN(date.getTime())
          ? ""
          : dates.format(date);
    const properties = {
      href: link(sessionId),
      className: running ? "running" : "",
      ariaCurrent: sessionId === this.#current ? "page" : null,
    };
    return h(
      "a",
      properties,
      h("span", { className: "clipped", dir: "auto" }, title ?? "Untitled"),
      h("small", "", state),
    );
  }
}
