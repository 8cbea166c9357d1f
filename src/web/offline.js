// Takes the place of rpc.js in an exported file, and answers from what was saved in it.

/**
 * @typedef {object} Saved
 * @property {string | null} title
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

export const titles = new Map([...sessions].map(([id, { title }]) => [id, title ?? "Untitled"]));

/**
 * @template Value
 * @param {Value | undefined} value
 */
function kept(value) {
  if (value === undefined) throw new Error("That is not part of this file.");
  return value;
}

/**
 * @param {string} method
 * @param {{sessionId: string, seq: number, texts: string[]}} payload
 */
export async function call(method, { sessionId, seq, texts }) {
  if (method === "markdown.render")
    return { documents: texts.map((text) => ({ html: kept(rendered.get(text)) })) };
  const { events, figures, streams } = kept(sessions.get(sessionId));
  return kept(
    {
      "session.history": { events, firstSeq: 0, lastSeq: figures.lastSeq },
      "session.stats": figures,
      "session.replay": { stream: streams[seq] ?? [] },
    }[method],
  );
}

/** @param {string} id */
export async function attachment(id) {
  const bytes = Uint8Array.from(atob(kept(attachments.get(id))), (byte) => byte.charCodeAt(0));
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
