// A list of which only the rows in view have elements. The others are space, of the height that they
// had when last seen, or of a guess. As guesses are corrected, the row at the top is held still.

import { positionOf } from "../log/events.js";
import { changed } from "../state/changes.js";
import { drawEach } from "./draw.js";

/** Rows this far outside the view are drawn too, for smooth scrolling and for the Tab key. */
const OVERSCAN_PX = 600;
/** Coming down to within this of the end starts following it. */
const NEAR_END_PX = 24;
const REVEAL_MARGIN_PX = 48;

export class LongList {
  /**
   * The row that is held still, and how far the view starts below its top. With none, the end is.
   * @type {{seq: number, offset: number} | undefined}
   */
  #anchor;
  /** @type {Map<number, number>} */
  #heights = new Map();
  /** @type {{seq: number}[]} */
  #rows = [];
  /** Where each row starts, and then where the last ends. */
  #tops = new Float64Array(1);
  #scrollTop = 0;

  /**
   * @param {HTMLElement} scroller
   * @param {HTMLElement} list it must be the first thing in the scroller
   * @param {number} guessPx
   */
  constructor(scroller, list, guessPx) {
    this.scroller = scroller;
    this.list = list;
    this.guessPx = guessPx;
    scroller.addEventListener("scroll", changed);
    // What the reader unfolds must not run away upwards.
    scroller.addEventListener("click", ({ target }) => {
      if (target instanceof Element && target.closest("summary")) this.hold();
    });
    // The browser would animate these past rows that it has to guess, and fall short.
    scroller.addEventListener("keydown", (event) => {
      if (event.target instanceof HTMLTextAreaElement || !["Home", "End"].includes(event.key))
        return;
      event.preventDefault();
      this.#jump(event.key === "Home" ? { seq: 0, offset: 0 } : undefined);
    });
    const resizes = new ResizeObserver(changed);
    for (const element of [scroller, ...scroller.children]) resizes.observe(element);
  }

  /** Whether there is more below, which will not come into view by itself. */
  get isAwayFromEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.scroller;
    return this.#anchor !== undefined && scrollHeight - scrollTop - clientHeight > NEAR_END_PX;
  }

  /** For other rows altogether. */
  reset() {
    this.#heights.clear();
    this.#rows = [];
    drawEach(this.list, []);
    this.followEnd();
  }

  followEnd() {
    this.#jump(undefined);
  }

  /** @param {number} seq @param {number} offset how far into its row the view is to start */
  reveal(seq, offset = 0) {
    this.#jump({ seq, offset: offset - REVEAL_MARGIN_PX });
  }

  /** @param {number} seq */
  isInView(seq) {
    const [at, { scrollTop, clientHeight }] = [positionOf(this.#rows, seq), this.scroller];
    return this.#tops[at] >= scrollTop && this.#tops[at + 1] <= scrollTop + clientHeight;
  }

  /** Stays where it is. */
  hold() {
    const { scrollTop } = this.scroller;
    const at = this.#rowAt(scrollTop);
    this.#anchor = this.#rows[at] && {
      seq: this.#rows[at].seq,
      offset: scrollTop - this.#tops[at],
    };
  }

  /** @param {{seq: number, offset: number} | undefined} anchor */
  #jump(anchor) {
    this.#anchor = anchor;
    this.#scrollTop = this.scroller.scrollTop;
    changed();
  }

  /** @param {number} px */
  #rowAt(px) {
    const after = this.#tops.findIndex((top) => top > px);
    return Math.max(0, Math.min(after < 0 ? Infinity : after - 1, this.#rows.length - 1));
  }

  #noticeScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.scroller;
    if (scrollTop === this.#scrollTop) return;
    // When the content shrinks, the browser moves up too, but stays at the very end.
    const slack = scrollTop > this.#scrollTop ? NEAR_END_PX : 0.9;
    if (scrollHeight - scrollTop - clientHeight <= slack) this.#anchor = undefined;
    else this.hold();
  }

  /** @param {{seq: number}} row */
  #heightOf({ seq }) {
    return this.#heights.get(seq) ?? this.guessPx;
  }

  #addUp() {
    this.#tops = new Float64Array(this.#rows.length + 1);
    this.#rows.forEach((row, at) => (this.#tops[at + 1] = this.#tops[at] + this.#heightOf(row)));
  }

  #wantedTop() {
    if (!this.#anchor) return Infinity;
    return this.#tops[positionOf(this.#rows, this.#anchor.seq)] + this.#anchor.offset;
  }

  /**
   * @template {{seq: number}} Row
   * @param {Row[]} rows in order
   * @param {(row: Row) => Part | undefined} partOf nothing if the row is still being read
   * @param {() => void} drawRest whatever follows the list in its scroller
   */
  draw(rows, partOf, drawRest) {
    const { scroller, list } = this;
    this.#noticeScrolling();
    if (rows !== this.#rows) {
      this.#rows = rows;
      this.#addUp();
    }
    const top = Math.max(
      0,
      Math.min(this.#wantedTop(), this.#tops[rows.length] - scroller.clientHeight),
    );
    const first = this.#rowAt(top - OVERSCAN_PX);
    const shown = rows.slice(first, this.#rowAt(top + scroller.clientHeight + OVERSCAN_PX) + 1);
    const elements = drawEach(
      list,
      shown.map((row) => partOf(row) ?? this.#placeholder(row)),
    );
    drawRest();
    const pad = () => {
      const below = this.#tops[rows.length] - this.#tops[first + shown.length];
      list.style.padding = `${this.#tops[first]}px 0 ${below}px`;
    };
    pad();
    const heights = elements.map((element) => element.getBoundingClientRect().height);
    if (heights.some((height, at) => Math.abs(height - this.#heightOf(shown[at])) > 0.1)) {
      heights.forEach((height, at) => this.#heights.set(shown[at].seq, height));
      this.#addUp();
      // Other rows may be in view now.
      changed();
    }
    const wanted = Math.max(
      0,
      Math.min(this.#wantedTop(), scroller.scrollHeight - scroller.clientHeight),
    );
    // Setting it would end a smooth scroll.
    if (Math.abs(wanted - scroller.scrollTop) >= 1) scroller.scrollTop = wanted;
    this.#scrollTop = scroller.scrollTop;
  }

  /** @param {{seq: number}} row @returns {Part} */
  #placeholder(row) {
    const build = () => {
      const element = document.createElement(this.list instanceof HTMLOListElement ? "li" : "div");
      element.ariaBusy = "true";
      element.style.height = `${this.#heightOf(row)}px`;
      return element;
    };
    return { key: row.seq, build };
  }
}
