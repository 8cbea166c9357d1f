// The box that prompts are typed into.

import { plain } from "./blocks.js";
import { button, find, h, reporting } from "./dom.js";
import { ServiceError, call, newId } from "./rpc.js";

/** A repeated rpcId runs once, so a prompt whose fate is unknown can safely be sent again. */
const SEND_TRIES = 8;
/** Safari ends a composition before the Enter that confirmed it, and marks that key thus. */
const IME_KEY_CODE = 229;

const input = find("textarea", "prompt");
const picker = find("input", "images");

export class Composer {
  /** @type {File[]} */
  #images = [];
  /** Prompts leave in the order that they were typed. */
  #sending = Promise.resolve();

  /**
   * @param {{
   *   show(rpcId: string, bubble: HTMLElement): void,
   *   hide(rpcId: string): void,
   *   writableSession(): Promise<string>,
   *   stop(): unknown,
   * }} host
   */
  constructor(host) {
    this.host = host;
    const stop = find("button", "stop");
    find("form", "composer").onsubmit = (event) => {
      event.preventDefault();
      this.#submit("queue");
    };
    find("button", "steer").onclick = () => this.#submit("steer");
    stop.onclick = reporting(() => host.stop());
    find("button", "attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.attach([...(picker.files ?? [])]);
      picker.value = "";
    };
    input.onpaste = ({ clipboardData }) =>
      this.attach([...(clipboardData?.files ?? [])].filter(isImage));
    input.onkeydown = (event) => {
      if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
      if (event.key === "Escape" && !stop.hidden) stop.click();
      if (event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      this.#submit(event.ctrlKey || event.metaKey ? "steer" : "queue");
    };
  }

  focus() {
    input.focus();
  }

  /** @param {boolean} running */
  setRunning(running) {
    if (find("button", "stop").hidden !== running) return;
    find("button", "stop").hidden = find("button", "steer").hidden = !running;
    find("button", "send").textContent = running ? "Queue" : "Send";
  }

  /** @param {File[]} images */
  attach(images) {
    this.#setImages([...this.#images, ...images]);
  }

  /** @param {File[]} images */
  #setImages(images) {
    this.#images = images;
    const chips = images.map((image) => {
      const remove = () => this.#setImages(this.#images.filter((other) => other !== image));
      return h("span", "row", thumbnail(image), button("Remove", remove, "quiet"));
    });
    find("div", "attachments").replaceChildren(...chips);
  }

  /** @param {Mode} mode */
  #submit(mode) {
    const [text, images, rpcId] = [input.value, this.#images, newId()];
    if (text.trim() === "" && images.length === 0) return;
    input.value = "";
    this.#setImages([]);
    this.host.show(
      rpcId,
      h("article", "message user", text && plain(text), ...images.map(thumbnail)),
    );
    const session = this.host.writableSession();
    const send = async () => {
      try {
        /** @type {Schemas["ContentPart"][]} */
        const content = [{ type: "text", text }, ...(await Promise.all(images.map(imagePart)))];
        const clientTimeZone = Intl.DateTimeFormat()
          .resolvedOptions()
          .timeZone.match(/^(?!Etc\/Unknown)\w.*/)?.[0];
        await deliver({ sessionId: await session, content, mode, clientTimeZone }, rpcId);
      } catch (error) {
        // Nothing that was typed is lost.
        this.host.hide(rpcId);
        input.value = [text, input.value].filter(Boolean).join("\n");
        this.attach(images);
        throw error;
      }
    };
    this.#sending = this.#sending.then(reporting(send));
  }
}

/** @param {File} file */
export function isImage(file) {
  return file.type.startsWith("image/");
}

/** @param {File} image */
function thumbnail(image) {
  const src = URL.createObjectURL(image);
  return h("img", { src, alt: image.name, onload: () => URL.revokeObjectURL(src) });
}

/**
 * @param {File} image
 * @returns {Promise<Schemas["ContentPart"]>}
 */
async function imagePart(image) {
  const reader = new FileReader();
  await new Promise((resolve, reject) =>
    Object.assign(reader, { onload: resolve, onerror: reject }).readAsDataURL(image),
  );
  return {
    type: "image",
    mediaType: image.type,
    name: image.name,
    data: String(reader.result).split(",")[1],
  };
}

/**
 * @param {Payloads["session.prompt"]} prompt
 * @param {string} rpcId
 */
async function deliver(prompt, rpcId) {
  for (let tries = 1; ; tries++) {
    try {
      return await call("session.prompt", prompt, rpcId);
    } catch (error) {
      const mayPass =
        error instanceof ServiceError && ["unreachable", "shutting-down"].includes(error.code);
      if (!mayPass || tries === SEND_TRIES) throw error;
      await new Promise((resume) => setTimeout(resume, 1000));
    }
  }
}
