// Images and downloads. A browser fetches those with no header, and the token must stay out of any
// URL that a user could copy.

import { mayPass } from "../service/errors.js";
import { attachment, fileUrl } from "../service/rpc.js";
import { pause } from "../state/changes.js";
import { isImage } from "../state/drafts.js";
import { h } from "./dom.js";

const RETRY_MS = 2000;

/** An object URL keeps its bytes in memory until it is revoked. */
const objectUrls = new FinalizationRegistry(URL.revokeObjectURL);

/**
 * Has the browser save a file. It goes straight to disk, however large it is.
 * @param {string} route
 * @param {Record<string, string>} parameters
 * @param {string} [name] by default, the one that the service gives it
 */
export async function download(route, parameters, name = "") {
  h("a", { href: await fileUrl(route, parameters), download: name }).click();
}

/**
 * An attached image, which is fetched when it first comes into view.
 * @param {Partial<Schemas["Attachment"]>} attachment
 */
export function attachedImage({ attachmentId = "", name, width, height }) {
  const image = h("img", { alt: name ?? "An attached image" });
  if (width && height) {
    // Keeps its place, so that the transcript does not jump when it arrives.
    image.width = width;
    image.style.aspectRatio = `${width} / ${height}`;
  }
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    load(image, attachmentId).catch(async (error) => {
      if (!mayPass(error)) return console.warn("dsh:", error);
      await pause(RETRY_MS);
      if (image.isConnected) observer.observe(image);
    });
  });
  observer.observe(image);
  return image;
}

/**
 * @param {HTMLImageElement} image
 * @param {string} id
 */
async function load(image, id) {
  image.src = URL.createObjectURL(await attachment(id));
  objectUrls.register(image, image.src);
}

/**
 * A file that has not been sent yet.
 * @param {File} file
 */
export function thumbnail(file) {
  if (!isImage(file)) return h("span", "clipped file", file.name);
  const image = h("img", { src: URL.createObjectURL(file), alt: file.name });
  objectUrls.register(image, image.src);
  return image;
}
