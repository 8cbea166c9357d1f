// Takes the place of rpc.js and socket.js in an exported file, and answers from what was saved in it.

/**
 * @typedef {object} Saved
 * @property {string | null} title
 * @property {Brief[]} briefs
 * @property {Values["session.history"]["events"]} events
 * @property {Values["session.stats"]} figures
 * @property {Record<number, StreamRecord[]>} streams
 * @property {[string, string][]} markdown
 * @property {Record<string, string>} attachments
 */

/** @type {Saved[]} */
const all = [...document.querySelectorAll('script[type="application/json"]')].map((script) =>
  JSON.parse(script.textContent ?? ""),
);
const sessions = new Map(all.map((saved) => [saved.figures.sessionId, saved]));
const rendered = new Map(all.flatMap(({ markdown }) => markdown));
const attachments = new Map(all.flatMap((saved) => Object.entries(saved.attachments)));

export const isReadOnly = true;
export const titles = new Map([...sessions].map(([id, { title }]) => [id, title ?? "Untitled"]));

/** @returns {never} */
function missing() {
  throw new Error("That is not part of this file.");
}

export { missing as newId };

export class Socket {
  isOpen = true;

  /** @param {string} _name @param {{onOpen(): void}} listener */
  constructor(_name, listener) {
    queueMicrotask(listener.onOpen);
  }

  send() {}
}

/**
 * @param {string} method
 * @param {{sessionId: string, seq: number, afterSeq: number, beforeSeq?: number, texts: string[]}} payload
 */
export async function call(method, { sessionId, seq, afterSeq, beforeSeq = Infinity, texts }) {
  if (method === "markdown.render")
    return { documents: texts.map((text) => ({ html: rendered.get(text) ?? missing() })) };
  const { title, briefs, events, figures, streams } = sessions.get(sessionId) ?? missing();
  switch (method) {
    case "session.get":
      return { sessionId, title, settings: {} };
    case "session.briefs":
      return { briefs, lastSeq: figures.lastSeq };
    case "session.history":
      return {
        events: events.filter(({ event }) => afterSeq < event.seq && event.seq < beforeSeq),
      };
    case "session.stats":
      // The parts of a session are added up, so its figures are given as the last part.
      return beforeSeq < Infinity ? { attempts: [] } : figures;
    case "session.replay":
      return { stream: streams[seq] ?? [] };
    default:
      return missing();
  }
}

/** @param {string} id */
export async function attachment(id) {
  const bytes = Uint8Array.from(atob(attachments.get(id) ?? missing()), (it) => it.charCodeAt(0));
  // With no type of its own, a browser could take it for a page.
  return new Blob([bytes], { type: "application/octet-stream" });
}

/**
 * @param {string} _route
 * @param {Record<string, string>} parameters
 */
export async function fileUrl(_route, { id }) {
  return URL.createObjectURL(await attachment(id));
}
