// Drives `examples/assistant` as two customers would.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:net";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { Service, launchBrowser, shows } from "./harness.js";

const SERVER = fileURLToPath(new URL("../../examples/assistant/server.js", import.meta.url));

async function freePort() {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address();
  await once(probe.close(), "close");
  return port;
}

test("its server has under 80 lines", () => {
  assert.ok(readFileSync(SERVER, "utf8").split("\n").length < 80);
});

test("two customers each use tools, reload, edit and stop", { timeout: 180_000 }, async (t) => {
  const port = await freePort();
  const app = `http://127.0.0.1:${port}`;
  const service = await Service.start({ config: `[access]\norigins = ["${app}"]` });
  t.after(() => service.stop());
  const env = { DSH_URL: service.url.origin, DSH_TOKEN: "token", PORT: port };
  const server = spawn(process.execPath, [SERVER], { env, stdio: ["ignore", "pipe", "inherit"] });
  t.after(() => server.kill());
  await once(server.stdout, "data");
  const browser = await launchBrowser();
  t.after(() => browser.close());
  const page = await browser.newPage({ timezoneId: "Asia/Tokyo" });
  const faults = [];
  page.on("pageerror", (fault) => faults.push(fault.stack));
  const send = async (text) => {
    await page.getByLabel("Message").fill(text);
    await page.keyboard.press("Enter");
    return service.nextReply();
  };
  const settles = async (...texts) => {
    await shows(page, "article p", ...texts);
    await page.locator("[data-status=ready]").waitFor();
  };

  await page.goto(app);
  (await send("Where is it?")).call("a", "orders").call("b", "timeZone").finish();
  let reply = await service.nextReply();
  assert.match(reply.history.join(), /^system: You help.*(kettle.*Tokyo|Tokyo.*kettle)/);
  reply.say("It has ");
  await shows(page, "article p", "Where is it?", "It has");
  await page.reload();
  await shows(page, "article p", "Where is it?", "It has");
  reply.say("shipped.").finish();
  await settles("Where is it?", "It has shipped.");
  await shows(page, "code", "tool-orders: output-available", "tool-timeZone: output-available");

  await page.getByRole("button", { name: "Edit" }).click();
  await page
    .locator("[type=file]")
    .setInputFiles({ name: "note.txt", mimeType: "text/plain", buffer: Buffer.from("No. 7") });
  reply = await send("Read this.");
  assert.match(
    reply.history.slice(1).join(),
    /^user: <file name="note.txt">\nNo. 7\n<\/file>\s+Read this.$/,
  );
  reply.say("Seven").finish();
  await settles("Read this.", "Seven");
  await service.call("token.revoke", { user: "customer-1" });
  await page.getByRole("button", { name: "Regenerate" }).click();
  (await service.nextReply()).say("Number seven ");
  await shows(page, "article p", "Read this.", "Number seven");
  await page.getByRole("button", { name: "Stop" }).click();
  await settles("Read this.", "Number seven");
  await page.reload();
  await settles("Read this.", "Number seven");
  const file = await page
    .getByRole("link", { name: "note.txt" })
    .evaluate(async ({ href }) => (await fetch(href)).text());
  assert.equal(file, "No. 7");
  await shows(page, "nav li", "Where is it?");

  await page.goto(page.url().replace("customer-1", "customer-2"));
  await page.getByLabel("Message").waitFor();
  await shows(page, "article, nav li");
  await page.getByRole("link", { name: "New chat" }).click();
  await page.waitForLoadState();
  (await send("And mine?")).call("c", "orders").finish();
  reply = await service.nextReply();
  assert.match(reply.history.at(-1), /lamp/);
  reply.finish();
  (await service.nextReply()).say("Being packed.").finish();
  await settles("And mine?", "Being packed.");
  assert.deepEqual(faults, []);
});
