// A server, a scripted model and a browser, all on loopback.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { chromium } from "playwright-core";

export const PIXEL = Buffer.from(
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
  "base64",
);

export function launchBrowser() {
  const executablePath =
    process.env.DSH_CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

/** One call to the model, which the test answers at its own pace. */
class Reply {
  constructor(response, body) {
    Object.assign(this, { response, body });
  }

  send(delta, finish_reason) {
    this.response.write(`data: ${JSON.stringify({ choices: [{ delta, finish_reason }] })}\n\n`);
    return this;
  }

  say(text, field = "content") {
    for (const word of text.split(/(?<= )/)) this.send({ [field]: word });
    return this;
  }

  call(id, name) {
    return this.send({ tool_calls: [{ id, function: { name, arguments: "{}" } }] });
  }

  /** The messages of the request, as in `user: Hello`. */
  get history() {
    return this.body.messages.map(({ role, content }) => `${role}: ${content}`);
  }

  finish() {
    const usage = { prompt_tokens: 100, completion_tokens: 20, prompt_cache_hit_tokens: 75 };
    this.send({}, "stop").response.end(`data: ${JSON.stringify({ usage })}\n\ndata: [DONE]\n\n`);
  }
}

export class Service {
  #replies = [];

  static async start({ config = "", dataDir } = {}) {
    const service = new Service();
    service.dir = mkdtempSync(join(tmpdir(), "dsh-"));
    service.dataDir = dataDir ?? join(service.dir, "data");
    service.model = createServer(async (request, response) => {
      service.#replies.push(
        new Reply(response, JSON.parse(Buffer.concat(await request.toArray()))),
      );
      service.model.emit("call");
    });
    await once(service.model.listen(0, "127.0.0.1"), "listening");
    const provider = `provider = "mock"\n[providers.mock]\nbase_url = "http://127.0.0.1:${service.model.address().port}"\nmodels = ["small", "large"]\n`;
    config = config.replaceAll("MOCK", `http://127.0.0.1:${service.model.address().port}`);
    writeFileSync(join(service.dir, "config.toml"), provider + config);
    await service.serve();
    return service;
  }

  /** Starts the server, on the same port as before if it has run before. */
  async serve(token = "token") {
    const env = {
      PATH: process.env.PATH,
      DSH_DATA_DIR: this.dataDir,
      DSH_CONFIG: join(this.dir, "config.toml"),
      DSH_TOKEN: token,
    };
    this.process = spawn(process.env.DSH_BINARY, ["serve", "--port", this.url?.port ?? "0"], {
      env,
      stdio: ["ignore", "pipe", "ignore"],
    });
    const [line] = await once(createInterface(this.process.stdout), "line");
    this.url = new URL(line.match(/http\S+/)[0]);
  }

  async kill(signal = "SIGKILL") {
    if (!this.process.kill(signal)) return;
    await once(this.process, "exit");
  }

  async stop() {
    await this.kill();
    this.model.closeAllConnections();
    this.model.close();
    rmSync(this.dir, { recursive: true });
  }

  async nextReply() {
    if (this.#replies.length === 0)
      await once(this.model, "call", { signal: AbortSignal.timeout(30_000) });
    return this.#replies.shift();
  }

  async post(path, body) {
    const response = await fetch(new URL(`/api/${path}`, this.url), {
      method: "POST",
      headers: { authorization: "Bearer token" },
      body,
    });
    return (await response.json()).result.value;
  }

  call(method, payload) {
    return this.post(method, JSON.stringify({ payload }));
  }
}

/** Waits until the elements that match hold exactly these texts. */
export async function shows(page, selector, ...texts) {
  const found = async () =>
    (await page.locator(selector).allTextContents()).map((text) => text.trim());
  let seen = await found();
  for (let tries = 0; tries < 400 && JSON.stringify(seen) !== JSON.stringify(texts); tries++) {
    await setTimeout(50);
    seen = await found();
  }
  assert.deepEqual(seen, texts);
}
