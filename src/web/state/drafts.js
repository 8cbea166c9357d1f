// What has been typed and not sent. Each session has its own draft, and so has each edit of a prompt.

import { textsIn } from "../log/events.js";
import { attachment } from "../service/rpc.js";
import { Shelf } from "./shelf.js";

/** @typedef {{session?: string, editsSeq?: number, answersCall?: string}} Destination with no session, a new one */

/** @type {Draft} */
const EMPTY = { text: "", files: [] };

/** @type {Shelf<Draft>} */
export const drafts = new Shelf("drafts");

/** @param {Destination} destination */
function keyOf({ session, editsSeq, answersCall }) {
  return JSON.stringify([session, editsSeq ?? answersCall]);
}

/** @param {Destination} destination */
export function draftFor(destination) {
  return drafts.values.get(keyOf(destination)) ?? EMPTY;
}

/** @param {Draft} draft */
export function isEmpty({ text, files }) {
  return text === "" && files.length === 0;
}

/** @param {Destination} destination @param {Draft} draft */
export function setDraft(destination, draft = EMPTY) {
  drafts.set(keyOf(destination), isEmpty(draft) ? undefined : draft);
}

/** @param {string} session */
export function forgetDrafts(session) {
  for (const key of drafts.values.keys())
    if (JSON.parse(key)[0] === session) drafts.set(key, undefined);
}

/**
 * Puts a prompt back, ahead of whatever has been typed since.
 * @param {Destination} destination
 * @param {Draft} draft
 */
export function giveBack(destination, { text, files }) {
  const since = draftFor(destination);
  setDraft(destination, {
    text: [text, since.text].filter(Boolean).join("\n"),
    files: [...files, ...since.files],
  });
}

/**
 * A logged prompt, as it was before it was sent.
 * @param {Block[]} blocks
 * @returns {Promise<Draft>}
 */
export async function draftOf(blocks) {
  const files = blocks
    .flatMap((block) => block.attachment ?? [])
    .map(async ({ attachmentId, name, mediaType }) => {
      const type = mediaType ?? "";
      return new File([await attachment(attachmentId)], name ?? "attachment", { type });
    });
  return { text: textsIn(blocks).join("\n\n"), files: await Promise.all(files) };
}

/** @param {File} file */
export function isImage(file) {
  return /^image\/(png|jpeg|webp|gif)$/.test(file.type);
}

/**
 * @param {Draft} draft
 * @returns {Promise<Schemas["ContentPart"][]>}
 */
export async function contentOf({ text, files }) {
  const parts = files.map(async (file) => {
    const reader = new FileReader();
    await new Promise((onloadend) => Object.assign(reader, { onloadend }).readAsDataURL(file));
    if (reader.error) throw new Error(`${file.name} cannot be read. Attach it again.`);
    const data = String(reader.result).split(",")[1] ?? "";
    const mediaType = isImage(file) || file.type === "application/pdf" ? file.type : "text/plain";
    return {
      type: /** @type {"image" | "file"} */ (isImage(file) ? "image" : "file"),
      mediaType,
      name: file.name,
      data,
    };
  });
  return [{ type: "text", text }, ...(await Promise.all(parts))];
}
