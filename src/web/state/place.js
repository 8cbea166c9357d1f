// What the URL names.

import { changed } from "./changes.js";

/** @typedef {Record<string, string | number | undefined>} Address */

function read() {
  const all = new URLSearchParams(location.hash.slice(1));
  const text = (/** @type {string} */ name) => all.get(name) || undefined;
  const [session, view = "", seq = ""] = ["session", "view", "seq"].map(text);
  const views = session ? ["trajectory", "compare"] : ["overview", "attempts"];
  return {
    session,
    view: views.includes(view) ? view : "chat",
    seq: /^\d{1,15}$/.test(seq) ? Number(seq) : undefined,
    /** The other parameters, which each belong to one view. */
    text,
  };
}

/** A new object for each visit, also to the same address. */
export let place = read();

function arrive() {
  place = read();
  changed();
}

/** @param {Address} address */
export function link(address) {
  const given = Object.entries(address).filter(([, value]) => value !== undefined);
  return `#${new URLSearchParams(given.map(([name, value]) => [name, `${value}`]))}`;
}

/** @param {Address} address */
export function go(address) {
  if (link(address) !== (location.hash || "#")) history.pushState(null, "", link(address));
  arrive();
}

addEventListener("hashchange", arrive);
addEventListener("click", ({ target }) => {
  if (target instanceof Element && target.closest("a")?.href === location.href) arrive();
});
