// Marks what a search has found, without touching the elements that hold it.

const MOST_MARKS = 200;

/** @param {string} query @param {boolean} isRegex */
export function matcher(query, isRegex) {
  try {
    return new RegExp(isRegex ? query : query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gimu");
  } catch {
    // The service's syntax is wider than the browser's. The event is still shown.
    return undefined;
  }
}

/**
 * A match may span elements, as one in highlighted code does.
 * @param {Element} element
 * @param {RegExp} pattern
 */
export function rangesIn(element, pattern) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  /** @type {{node: Node, start: number}[]} */
  const pieces = [];
  let text = "";
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement?.closest("summary, .tools, .rework")) continue;
    pieces.push({ node, start: text.length });
    text += node.textContent;
  }
  /** @type {Range[]} */
  const ranges = [];
  for (const { index, 0: found } of text.matchAll(pattern)) {
    const end = index + found.length;
    const from = pieces.findLast(({ start }) => start <= index);
    const to = pieces.findLast(({ start }) => start < end);
    if (!found || !from || !to) continue;
    const range = new Range();
    range.setStart(from.node, index - from.start);
    range.setEnd(to.node, end - to.start);
    if (ranges.push(range) === MOST_MARKS) break;
  }
  return ranges;
}

/** @param {string} name @param {Range[]} ranges */
export function highlight(name, ranges) {
  CSS.highlights?.set(name, new Highlight(...ranges));
}
