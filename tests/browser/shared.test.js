// An exported HTML file, opened from the disk with the server gone.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { PIXEL, Service, launchBrowser, shows } from "./harness.js";

const MARKUP = "</script><img src=http://127.0.0.1:1/x onerror=alert(1)>";

test("it has the transcript and the inspector, and runs and fetches nothing", async (t) => {
  const [service, browser] = [await Service.start(), await launchBrowser()];
  t.after(() => Promise.all([service.stop(), browser.close()]));
  const sessionId = `a"<b>`;
  await service.call("session.create", { sessionId, title: MARKUP, user: "a" });
  const image = { type: "image", mediaType: "image/png", data: PIXEL.toString("base64") };
  const content = [{ type: "text", text: MARKUP }, image];
  const answered = service.call("session.prompt", { sessionId, content, wait: true });
  (await service.nextReply()).say(`**你好** ${MARKUP}`).finish();
  await answered;
  await service.call("session.fork", { sessionId });

  const { token } = await service.call("token.create", { user: "a", readOnly: true });
  const query = new URLSearchParams({ sessionId, format: "html", subagents: "true" });
  const response = await fetch(new URL(`/api/session.export?${query}`, service.url), {
    headers: { authorization: `Bearer ${token}` },
  });
  const file = join(service.dir, "shared.html");
  writeFileSync(file, await response.text());

  const page = await (await browser.newContext({ offline: true })).newPage();
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => faults.push(message.text()));
  page.on("request", (request) => /^http/.test(request.url()) && faults.push(request.url()));
  await page.goto(pathToFileURL(file).href);
  await shows(page, "#title", MARKUP);
  await shows(page, ".assistant .markdown", `你好 ${MARKUP}`);
  await shows(page, ".assistant strong", "你好");
  await page.waitForFunction(() => document.querySelector(".user img").naturalWidth === 1);
  assert.ok(await page.locator("#composer").isHidden());

  await page.getByRole("link", { name: "Tokens" }).first().click();
  await shows(page, "#inspector .token", "**你好**", ...MARKUP.split(" "));
  await page.getByLabel("Session", { exact: true }).selectOption({ index: 1 });
  await shows(page, "#title", `${MARKUP} (fork)`);
  assert.deepEqual(faults, []);
});
