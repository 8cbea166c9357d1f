// The page is drawn from its state, at most once a frame, whenever any of that has changed.

let drawPage = () => {};
let isDue = false;

/** @type {Map<string, {close?(): void}>} */
const held = new Map();
const used = new Set();

export function changed() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    used.clear();
    drawPage();
    for (const [key, thing] of held) if (!used.has(key) && held.delete(key)) thing.close?.();
  });
}

/** @param {() => void} draw */
export function drawWith(draw) {
  drawPage = draw;
  changed();
}

/**
 * The thing of this name. It is made when a view first asks, and closed when none does any more.
 * @template {object} Thing
 * @param {string} key
 * @param {() => Thing} make
 */
export function inUse(key, make) {
  used.add(key);
  if (!held.has(key)) held.set(key, make());
  return /** @type {Thing} */ (held.get(key));
}

/** @param {unknown[] | undefined} before @param {unknown[]} now */
export function areSame(before, now) {
  return before?.length === now.length && now.every((input, at) => Object.is(input, before[at]));
}

/**
 * `compute`, which runs again only when it is given other inputs than last time.
 * @template {unknown[]} Inputs
 * @template Result
 * @param {(...inputs: Inputs) => Result} compute
 * @returns {(...inputs: Inputs) => Result}
 */
export function memo(compute) {
  /** @type {{inputs: Inputs, result: Result} | undefined} */
  let last;
  return (...inputs) => {
    if (!last || !areSame(last.inputs, inputs)) last = { inputs, result: compute(...inputs) };
    return last.result;
  };
}

/** @param {number} ms */
export function pause(ms) {
  return new Promise((resume) => setTimeout(resume, ms));
}
