// What changed from one request to the next.

/** @typedef {{path: string, before?: unknown, after?: unknown}} Change */

/** How much of a text is shown on each side of its change. */
const CONTEXT_CHARS = 40;

/** @param {unknown} a @param {unknown} b */
const isSame = (a, b) => a === b || JSON.stringify(a) === JSON.stringify(b);

/**
 * How many items the two share at their start, and how many more at their end.
 * @param {ArrayLike<unknown>} a
 * @param {ArrayLike<unknown>} b
 */
function sharedEnds(a, b) {
  const most = Math.min(a.length, b.length);
  let [head, tail] = [0, 0];
  while (head < most && isSame(a[head], b[head])) head++;
  while (head + tail < most && isSame(a[a.length - 1 - tail], b[b.length - 1 - tail])) tail++;
  return [head, tail];
}

/**
 * Items are paired by their place, unless an equal one comes later, as after a summary.
 * @param {unknown[]} before
 * @param {unknown[]} after
 * @param {string} path
 */
function inLists(before, after, path) {
  const [old, fresh] = [before, after].map((list) => list.map((item) => JSON.stringify(item)));
  /** @type {Change[]} */
  const changes = [];
  let [from, to] = [0, 0];
  while (from < old.length || to < fresh.length) {
    const isDropped = from < old.length && !fresh.includes(old[from], to);
    const isAdded = to < fresh.length && !old.includes(fresh[to], from);
    if (old[from] === fresh[to] || (isDropped && isAdded))
      changes.push(...difference(before[from++], after[to], `${path}[${to++}]`));
    else if (isAdded) changes.push({ path: `${path}[${to}]`, after: after[to++] });
    else changes.push({ path: `${path}[${from}]`, before: before[from++] });
  }
  return changes;
}

/** @param {string} before @param {string} after */
function inTexts(before, after) {
  const [old, fresh] = [[...before], [...after]];
  const [head, tail] = sharedEnds(old, fresh).map((shared) => Math.max(0, shared - CONTEXT_CHARS));
  const excerpt = (/** @type {string[]} */ text) =>
    `${head ? "…" : ""}${text.slice(head, text.length - tail).join("")}${tail ? "…" : ""}`;
  return { before: excerpt(old), after: excerpt(fresh) };
}

/**
 * @param {any} before
 * @param {any} after
 * @returns {Change[]}
 */
export function difference(before, after, path = "") {
  if (isSame(before, after)) return [];
  const both = [before, after];
  if (both.every(Array.isArray)) return inLists(before, after, path);
  if (both.every((it) => typeof it === "string")) return [{ path, ...inTexts(before, after) }];
  if (both.some((it) => !(it instanceof Object) || Array.isArray(it)) || before.role !== after.role)
    return [{ path, before, after }];
  const [old, fresh] = both.map((it) => new Map(Object.entries(it)));
  return [...new Set([...old.keys(), ...fresh.keys()])].flatMap((name) =>
    difference(old.get(name), fresh.get(name), path ? `${path}.${name}` : name),
  );
}
