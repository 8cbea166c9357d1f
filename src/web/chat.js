// The conversation: stored messages, then the answer in flight.

import { blockElement } from "./blocks.js";
import { button, find, folded, h, link, oncePerFrame, reporting } from "./dom.js";
import { explainEnding, explainRetry, messageOf, preview } from "./events.js";
import { Fold } from "./fold.js";
import { LiveAnswer } from "./live.js";
import { copyButton, render } from "./markdown.js";
import { markTakenBack, placed } from "./retries.js";
import { call } from "./rpc.js";
import { WaitingList } from "./waiting.js";

/** Within this of the end the view follows new text; within it of the start it loads more. */
const NEAR_PX = 80;

const scroller = find("section", "chat");
const transcript = find("div", "transcript");
const earlier = find("button", "earlier");

/** @typedef {{older: Node[], newer: Node[], rpcIds: (string | undefined)[]}} Built */

export class Chat {
  /** The seqs that are in the transcript, or on their way to it. */
  #shown = { first: Infinity, last: -1 };
  /** @type {Built | undefined} */
  #ready;
  #building = false;
  #closed = false;
  #following = true;
  /** @type {LiveAnswer | undefined} */
  #live;
  /** @type {Map<string | undefined, HTMLElement>} */
  #calls = new Map();
  /** Images and failed attempts arrive after their paint. */
  #resizes = new ResizeObserver(() => this.#keepEndInView());
  repaint = oncePerFrame(() => this.#paint());

  /** @param {import("./session.js").Session | undefined} session */
  constructor(session) {
    this.session = session;
    this.waitingList = new WaitingList(session?.id ?? "");
    for (const id of ["transcript", "live", "unsent", "waiting"]) find("div", id).replaceChildren();
    find("div", "welcome").hidden = session !== undefined;
    earlier.hidden = true;
    earlier.onclick = reporting(() => session?.loadEarlier());
    this.#resizes.observe(find("div", "chat-column"));
    let lastTop = 0;
    scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = scroller;
      // Growing text also moves the end away, so only scrolling up stops the following.
      this.#following =
        scrollHeight - scrollTop - clientHeight < NEAR_PX ||
        (this.#following && scrollTop >= lastTop);
      lastTop = scrollTop;
      if (scrollTop < NEAR_PX && !earlier.hidden && !this.#building) earlier.click();
    };
  }

  close() {
    this.#closed = true;
    this.#resizes.disconnect();
  }

  #keepEndInView() {
    if (this.#following) scroller.scrollTop = scroller.scrollHeight;
  }

  stayAtStart() {
    this.#following = false;
  }

  follow() {
    this.#following = true;
    this.repaint();
  }

  /** Builds what is new off the page, Markdown included, so that it appears in one piece. */
  async update() {
    const { session } = this;
    const [first, last] = [session?.events[0]?.seq ?? Infinity, session?.events.at(-1)?.seq ?? -1];
    if (!session || this.#building || (first === this.#shown.first && last === this.#shown.last))
      return this.repaint();
    const newer = session.events.filter(({ seq }) => seq > this.#shown.last);
    const older = session.events.filter(
      ({ seq }) => seq < this.#shown.first && seq <= this.#shown.last,
    );
    [this.#shown, this.#building] = [{ first, last }, true];
    /** @type {{element: HTMLElement, text: string}[]} */
    const prose = [];
    /** @param {LogEvent[]} events */
    const build = (events) =>
      events.flatMap((event) => placed(event, this.#elementOf(event, session.id, prose)));
    const ready = {
      older: build(older),
      newer: build(newer),
      rpcIds: newer.map((event) => messageOf(event)?.rpcId),
    };
    // If the renderer cannot be reached, the text stays as it is.
    const documents = await render(
      prose.map(({ text }) => text),
      false,
    ).catch(() => []);
    documents.forEach(({ nodes }, at) =>
      prose[at].element.replaceWith(h("div", "markdown", nodes)),
    );
    this.#ready = ready;
    this.repaint();
  }

  #paint() {
    const { session } = this;
    if (this.#closed || !session) return;
    if (this.#ready) this.#insert(this.#ready);
    // A settled answer replaces the live one in the same frame, so it never shows twice or not at all.
    const isCurrent = !this.#building && (session.events.at(-1)?.seq ?? -1) === this.#shown.last;
    if (isCurrent && this.#live?.fold !== session.live?.fold) {
      this.#live = session.live && new LiveAnswer(session.live.fold, this.repaint);
      find("div", "live").replaceChildren(this.#live?.element ?? "");
    }
    this.#live?.paint();
    for (const { rpcId } of session.waiting.prompts) session.unsent.delete(rpcId ?? "");
    const unsent = find("div", "unsent");
    if (unsent.childElementCount + session.unsent.size > 0)
      unsent.replaceChildren(...session.unsent.values());
    this.waitingList.paint(session.waiting);
    this.#keepEndInView();
    if (!this.#building && (!isCurrent || session.events[0]?.seq < this.#shown.first))
      this.update();
  }

  /** @param {Built} built */
  #insert({ older, newer, rpcIds }) {
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    earlier.hidden = this.session?.firstSeq === 0;
    transcript.prepend(...older);
    if (older.length > 0) scroller.scrollTop = scroller.scrollHeight - fromEnd;
    transcript.append(...newer);
    markTakenBack(transcript);
    for (const rpcId of rpcIds) this.session?.unsent.delete(rpcId ?? "");
    if (newer.some((node) => node instanceof Element && node.matches(".assistant"))) {
      this.#live = undefined;
      find("div", "live").replaceChildren();
    }
    [this.#ready, this.#building] = [undefined, false];
  }

  /**
   * @param {LogEvent} event
   * @param {string} sessionId
   * @param {{element: HTMLElement, text: string}[]} prose collects the text to render as Markdown
   */
  #elementOf(event, sessionId, prose) {
    const message = messageOf(event);
    const tokens = () =>
      h(
        "a",
        {
          className: "button quiet",
          href: link(sessionId, { view: "trajectory", seq: `${event.seq}` }),
        },
        "Tokens",
      );
    if (event.type === "llm/retry") return h("p", "remark retry", explainRetry(event));
    if (event.type === "request/notice") return h("p", "remark", `${event.data?.message}`);
    if (event.type === "turn/end") return turnEnd(event, sessionId);
    if (event.type === "assistant/attempt") return cutAnswer(event, sessionId, tokens());
    // Unless it is an edited prompt, a replacement changes what the model sees, not what was said.
    const isSaid = !(event.surfaceOp instanceof Object) || message?.role === "user";
    if (!message || message.content.length === 0 || !isSaid) return undefined;
    const blocks = () => message.content.map(blockElement);
    if (message.role === "user") return h("article", "message user", ...blocks());
    if (message.role !== "assistant") {
      const label = {
        system: "System",
        context: "Context",
        tool: message.isError ? "Error" : "Result",
      }[message.role];
      const row = folded(
        `aside ${message.isError ? "failed" : ""}`,
        [h("b", "", label), h("span", "clipped", preview(message.content))],
        blocks,
      );
      const card = this.#calls.get(message.callId);
      this.#calls.delete(message.callId);
      return card ? void card.append(row) : row;
    }
    const elements = blocks();
    message.content.forEach(({ type, id, text }, at) => {
      if (type === "text") prose.push({ element: elements[at], text: String(text) });
      if (type === "tool-call") this.#calls.set(String(id), elements[at]);
    });
    const said = message.content
      .flatMap(({ type, text }) => (type === "text" ? [text] : []))
      .join("\n\n");
    return h(
      "article",
      "message assistant",
      ...elements,
      h("div", said ? "row tools" : "row tools minor", said && copyButton(said), tokens()),
    );
  }
}

/**
 * @param {LogEvent} event
 * @param {string} sessionId
 */
function turnEnd({ seq, data }, sessionId) {
  const fork = async () =>
    (location.hash = link((await call("session.fork", { sessionId, atSeq: seq })).sessionId));
  const remark = h(
    "span",
    data?.reason?.kind === "error" ? "remark failed" : "remark",
    explainEnding(data?.reason),
  );
  return h("div", "turn-end", remark, button("Fork from here", fork, "quiet"));
}

/**
 * What a failed attempt had said. It is not in the page of events, so it is fetched.
 * @param {LogEvent} event
 * @param {string} sessionId
 * @param {HTMLElement} tokensLink
 */
function cutAnswer({ seq }, sessionId, tokensLink) {
  const element = h("article", { className: "message assistant cut", hidden: true });
  call("session.replay", { sessionId, seq })
    .then(({ stream }) => {
      const blocks = new Fold(stream).blocks();
      element.append(
        ...blocks.map(blockElement),
        h(
          "div",
          "row",
          h("span", "remark", "Unfinished; the model will not see this."),
          tokensLink,
        ),
      );
      element.hidden = blocks.length === 0;
    })
    .catch((error) => console.warn("dsh:", error));
  return element;
}
