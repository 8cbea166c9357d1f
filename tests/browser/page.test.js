// The page's everyday work.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { setTimeout } from "node:timers/promises";
import { PIXEL, shows } from "./harness.js";
import { oldLog } from "./logs.js";
import { ANSWERS, MCP, browser, drop, press, scenario, sessionIn } from "./scenario.js";

scenario(
  "an answer streams, then settles as Markdown with figures and a title",
  async ({ page, ask }) => {
    const reply = await ask("Show me code");
    await shows(page, ".message.user", "Show me code");
    reply.say("Let me think", "reasoning_content");
    await shows(page, ".streaming .reasoning[open] .plain", "Let me think");
    reply.say("**Here** it is:\n\n```js\nlet a;\n");
    await shows(page, ".streaming strong", "Here");
    reply.say("```").finish();
    await page.locator("#transcript .code").getByRole("button", { name: "Copy" }).click();
    assert.equal(await page.evaluate(() => navigator.clipboard.readText()), "let a;\n");
    await shows(page, "strong", "Here");
    await shows(page, "#title, #sessions span.clipped", "Show me code", "Show me code");
    await page.locator("#figures").getByText("cache hits 75%").waitFor();
    assert.match(page.url(), /\/#session=\w+$/);
  },
);

scenario(
  "a reload and a second tab in mid-answer show no gap and no doubled text",
  async ({ page, context, ask }) => {
    const reply = (await ask("Count")).say("one two ");
    await shows(page, ANSWERS, "one two");
    await page.reload();
    const second = await context.newPage();
    await second.goto(page.url());
    reply.say("three ");
    for (const tab of [page, second]) await shows(tab, ANSWERS, "one two three");
    reply.say("four").finish();
    for (const tab of [page, second])
      await shows(tab, "#transcript .markdown, .streaming", "one two three four");
  },
);

scenario(
  "a killed server comes back with the partial answer, and the page goes on",
  async ({ page, service, ask }) => {
    (await ask("Count")).say("one two");
    await setTimeout(1500);
    await service.kill();
    await page.locator("#offline").waitFor();
    await page.keyboard.type("Typed while it was down");
    await page.keyboard.press("Enter");
    await page.getByText("Not sent yet").waitFor();
    await service.serve();
    (await service.nextReply()).say("one two three").finish();
    (await service.nextReply()).say("Back.").finish();
    await shows(page, ANSWERS, "one two", "one two three", "Back.");
    await shows(page, ".message.user", "Count", "Typed while it was down");
    await page.getByText("Unfinished").waitFor();
  },
);

scenario(
  "a retry hides what it took back, until that is asked for",
  async ({ page, service, ask }) => {
    (await ask("Old prompt")).say("Old answer.").finish();
    await page.locator(".turn-end").waitFor();
    const [{ sessionId }] = (await service.call("session.list", {})).items;
    const { events } = await service.call("session.history", { sessionId });
    const { seq } = events.find(({ event }) => event.type === "user/message").event;
    for (const [retry, answer] of [
      [{ seq, content: [{ type: "text", text: "New prompt" }] }, "Second."],
      [{}, "Third."],
    ]) {
      const ended = service.call("session.retry", { sessionId, wait: true, ...retry });
      (await service.nextReply()).say(answer).finish();
      await ended;
    }
    const visible = ".message.user:visible, .message.assistant .markdown:visible";
    await shows(page, visible, "New prompt", "Third.");
    await page.reload();
    await shows(page, visible, "New prompt", "Third.");
    await page.getByRole("button", { name: "Earlier versions" }).first().click();
    await shows(page, visible, "Old prompt", "Old answer.", "New prompt", "Second.", "Third.");
  },
);

{
  const mux = {};
  const prepare = (page) =>
    page.routeWebSocket(/events\.mux/, (socket) => {
      mux.socket = socket;
      socket
        .connectToServer()
        .onMessage((frame) => (mux.losing?.test(frame) ? (mux.losing = null) : socket.send(frame)));
    });
  scenario(
    "malformed, lost and cut-off frames are all recovered from",
    async ({ page, ask }) => {
      const reply = (await ask("Count")).say("one ");
      await shows(page, ANSWERS, "one");
      const warned = page.waitForEvent("console", (message) =>
        message.text().includes("malformed frame"),
      );
      const sessionId = sessionIn(page);
      for (const frame of [
        "{",
        "null",
        JSON.stringify({ type: "session/event", sessionId, event: {} }),
      ])
        mux.socket.send(frame);
      await warned;
      mux.losing = /two/;
      reply.say("two ");
      await setTimeout(200);
      reply.say("three ");
      await shows(page, ANSWERS, "one two three");
      await mux.socket.close();
      reply.say("four").finish();
      await shows(page, ANSWERS, "one two three four");
    },
    { prepare },
  );
}

scenario("another server on the same host is sent no credential", async ({ page, context }) => {
  const neighbour = createServer((request, response) => response.end(request.rawHeaders.join()));
  await once(neighbour.listen(0, "127.0.0.1"), "listening");
  try {
    await page.goto(`http://127.0.0.1:${neighbour.address().port}/`);
    assert.doesNotMatch(await page.textContent("body"), /cookie|authorization|token/i);
    assert.equal(await page.evaluate(() => localStorage.length), 0);
    assert.deepEqual(await context.cookies(), []);
  } finally {
    neighbour.close().closeAllConnections();
  }
});

scenario("the plain address works, also after a wrong token", async ({ page, service }) => {
  const plain = `${service.url.origin}/`;
  assert.equal(page.url(), plain);
  for (const url of [plain, `${plain}?token=wrong`]) {
    await page.goto(url);
    await page.locator("#model option", { hasText: "large" }).waitFor({ state: "attached" });
    assert.equal(page.url(), plain);
  }
});

scenario("a visitor without the token is told where to get it", async ({ service }) => {
  const visitor = await browser.newContext();
  const page = await visitor.newPage();
  const message = page.getByText("You are not signed in. Open the URL that dsh serve printed");
  for (const query of ["", "?token=wrong"]) {
    await page.goto(`${service.url.origin}/${query}`);
    await message.waitFor();
  }
  await (await visitor.newPage()).goto(service.url.href);
  await message.waitFor({ state: "hidden" });
  await visitor.close();
});

scenario("an imported log's file is saved under its name", async ({ page, service }) => {
  const attachmentId = `sha256:${createHash("sha256").update("notes").digest("hex")}`;
  const file = { type: "file", attachment: { attachmentId, name: "notes.txt", bytes: 5 } };
  const log = oldLog(1).replace('{"type":"text","text":"Question 1"}', JSON.stringify(file));
  await service.post("session.import", log);
  await service.post("attachment", "notes");
  await page.goto(`${service.url.origin}/#session=old`);
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, "notes.txt")]);
  assert.equal(download.suggestedFilename(), "notes.txt");
  assert.equal(readFileSync(await download.path(), "utf8"), "notes");
});

scenario("a response with another rpcId is not believed", async ({ page }) => {
  await page.route(/session\.create/, (route) =>
    route.fulfill({ json: { rpcId: "other", result: { ok: true, value: { sessionId: "x" } } } }),
  );
  await page.keyboard.type("Hello\n");
  await page.getByText("answered a different call").waitFor();
  assert.equal(await page.inputValue("#prompt"), "Hello");
});

scenario("queue, withdraw, steer and stop, also after a reload", async ({ page, service, ask }) => {
  const first = (await ask("First")).say("Working");
  await page.keyboard.type("Never mind\n");
  await press(page, "Withdraw");
  await page.waitForFunction(() => document.querySelector("#prompt").value === "Never mind");
  await page.fill("#prompt", "Also this");
  await press(page, "Steer");
  await shows(page, ".queued b", "Steering");
  first.finish();
  const second = (await service.nextReply()).say("Half of");
  assert.equal(second.body.messages.at(-1).content, "Also this");
  await shows(page, ANSWERS, "Working", "Half of");
  await page.reload();
  await press(page, "Stop");
  await shows(page, ".turn-end .remark", "Stopped.");
  await shows(page, ANSWERS, "Working", "Half of");
  await shows(page, ".message.user", "First", "Also this");
});

scenario("an image, a chosen model, a retry and an error", async ({ page, service }) => {
  await page.selectOption("#model", { label: "large · mock" });
  await page.setInputFiles("#files", { name: "dot.png", mimeType: "image/png", buffer: PIXEL });
  await press(page, "Send");
  const first = await service.nextReply();
  assert.equal(first.body.model, "large");
  assert.match(first.body.messages[0].content[0].image_url.url, /^data:image\/png/);
  first.response.writeHead(429).end();
  (await service.nextReply()).response.writeHead(401).end("bad key");
  await page.getByText(/limiting requests.*Trying again/).waitFor();
  await shows(page, ".turn-end .failed", "The provider did not accept the key. (bad key)");
  await page.waitForFunction(() => document.querySelector("#transcript img").naturalWidth === 1);
});

scenario(
  "a host tool waits for approval, and its result follows its call",
  async ({ page, service, ask }) => {
    (await ask("Echo")).send({ tool_calls: [MCP.call(0, "ping")] }).finish();
    await press(page, "Allow");
    (await service.nextReply()).say("Done.").finish();
    await shows(page, ".aside.tool summary", "Result of mcp__all__echoEcho: ping");
    await shows(page, ".ask");
  },
  { config: MCP.config },
);

scenario("rename, fork from a turn, filter, export and delete", async ({ page, ask }) => {
  for (const prompt of ["One", "Two"]) (await ask(prompt)).say("Yes.").finish();
  await shows(page, ".turn-end button", "Fork from here", "Fork from here");
  await page.getByText("Fork from here").first().click();
  await shows(page, ".message.user", "One");
  await press(page, "Session actions");
  await press(page, "Rename");
  await page.keyboard.type("Branch\n");
  await shows(page, "#sessions span.clipped", "One", "Branch");
  await page.fill("#query", "bra");
  await shows(page, "#sessions span.clipped", "Branch");
  await press(page, "Session actions");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    page.getByText("Export as JSONL").click(),
  ]);
  assert.match(readFileSync(await download.path(), "utf8"), /"isSeeded":true/);
  assert.equal((await fetch(download.url())).status, 401);
  await press(page, "Session actions");
  await press(page, "Delete");
  await page.click("#confirm");
  await shows(
    page,
    "#sessions li, #title",
    "No session matches. Enter searches the text.",
    "New session",
  );
});

scenario(
  "a dropped v0 log opens, pages back, shows its tokens, and continues in a fork",
  async ({ page, ask }) => {
    await drop(page, "old.jsonl", oldLog(40));
    await page.getByText("Question 40").waitFor();
    await page.locator("#chat").evaluate((chat) => (chat.scrollTop = 0));
    await page.locator("#chat").getByText("Question 1", { exact: true }).waitFor();

    await press(page, "↓ Latest");
    await page.getByText("Question 40").waitFor();
    await page.getByRole("link", { name: "Tokens" }).last().click();
    await shows(page, ".token", "你", "好", "there");
    assert.deepEqual(
      await page
        .locator(".token")
        .evaluateAll((tokens) => tokens.map((token) => token.classList[1])),
      ["shade2", "shade1", "shade4"],
    );
    assert.equal(await page.locator(".chart .stall").count(), 1);
    await page.getByLabel("Position").fill("500");
    await shows(page, ".token.ahead", "there");
    await press(page, "Play");
    await shows(page, ".readout", "3 at 1.1 s");
    await shows(
      page,
      "#events li:nth-last-child(-n + 6) .badge",
      "user",
      "context",
      "failed",
      "assistant",
      "step/end",
      "turn/end",
    );
    assert.equal(
      await page.locator(".bar.failed").count(),
      await page.locator(".bar.user").count(),
    );

    await page.getByRole("link", { name: "Chat" }).click();
    await page.locator("#prompt:focus").waitFor();
    const reply = await ask("Go on");
    assert.equal(reply.body.messages.length, 121);
    await page.waitForURL((url) => !url.hash.includes("=old"));
  },
);

scenario("a damaged log is refused with its line, and can be salvaged", async ({ page }) => {
  await drop(page, "torn.jsonl", oldLog(2).replace('{"type":"step/end"', "oops"));
  await page.getByText("torn.jsonl: line 9: not valid JSON").waitFor();
  await press(page, "Salvage");
  await shows(page, ".message.user", "Question 1", "Question 2");
});

scenario("a log that differs from its session can be imported as a copy", async ({ page }) => {
  await drop(page, "first.jsonl", oldLog(2));
  await shows(page, ".message.user", "Question 1", "Question 2");
  await drop(page, "other.jsonl", oldLog(2).replaceAll("Question 2", "Another"));
  await press(page, "Import as a copy");
  await shows(page, ".message.user", "Question 1", "Another");
});

scenario("hostile markup stays text everywhere", async ({ page, service, ask }) => {
  const requested = [];
  page.on("request", (request) => requested.push(request.url()));
  const markup = `<img src=/trap onerror=window.owned=1><script>window.owned=1</script>`;
  const hostile = `${markup}\n\n[a](javascript:window.owned=1) ![b](${service.url.origin}/trap) <iframe src=/trap>\n\n\`\`\`"><b\nx\n\`\`\`\n\nend`;
  const reply = (await ask(markup)).say(hostile, "reasoning_content").say(hostile);
  await page.locator(".streaming .markdown p").first().waitFor();
  reply
    .send({ tool_calls: [{ id: markup, function: { name: markup, arguments: markup } }] })
    .finish();
  (await service.nextReply()).response.writeHead(400).end(markup);
  await page.locator(".turn-end .failed").waitFor();
  await page.getByRole("link", { name: "Tokens" }).first().click();
  await page.locator(".token").first().waitFor();
  await page.evaluate(() =>
    document.querySelectorAll("details").forEach((details) => (details.open = true)),
  );
  await setTimeout(200);
  assert.ok((await page.textContent("#transcript .markdown")).startsWith(markup));
  assert.equal(await page.locator("body :is(img, script, iframe, a[href^=javascript])").count(), 0);
  assert.equal(await page.evaluate(() => window.owned), undefined);
  assert.deepEqual(
    requested.filter((url) => url.includes("trap")),
    [],
  );
});

scenario(
  "on a phone, Enter during composition does not send, and nothing overflows",
  async ({ page, context, service }) => {
    const ime = await context.newCDPSession(page);
    await ime.send("Input.imeSetComposition", {
      text: "nihao",
      selectionStart: 5,
      selectionEnd: 5,
    });
    await ime.send("Input.dispatchKeyEvent", {
      type: "rawKeyDown",
      key: "Enter",
      windowsVirtualKeyCode: 13,
    });
    await ime.send("Input.insertText", { text: "你好" });
    await shows(page, ".message.user");
    await page.keyboard.press("Enter");
    const reply = await service.nextReply();
    assert.equal(reply.body.messages[0].content, "你好");
    reply.say(`${"长".repeat(99)}\n\n\`\`\`\n${"x".repeat(300)}\n\`\`\``).finish();
    await page.locator("#transcript .code").waitFor();
    assert.ok(
      await page.locator("#chat").evaluate((chat) => chat.scrollWidth <= window.innerWidth),
    );
    await press(page, "Sessions");
    await page.getByRole("link", { name: "你好" }).waitFor();
  },
  { viewport: { width: 360, height: 700 } },
);
