// The page says only what is so.

import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";
import { shows } from "./harness.js";
import { oldLog } from "./logs.js";
import { ANSWERS, MCP, drop, press, scenario, sessionIn } from "./scenario.js";

const SECOND_PROVIDER = '[providers.other]\nbase_url = "MOCK"\nmodels = ["tiny"]';

async function configure(page, fields) {
  await press(page, "Settings");
  for (const [label, value] of Object.entries(fields))
    await page.locator("#settings").getByLabel(label).fill(value);
  await press(page, "Save");
  await page.locator("#settings").waitFor({ state: "hidden" });
}

scenario(
  "a second tab follows the settings, and saves only what it changed",
  async ({ page, context, talk }) => {
    await configure(page, { "System prompt": "Old rule." });
    await talk("One", "Yes.");
    await shows(page, ".aside.system .clipped", "Old rule.");
    const second = await context.newPage();
    await second.goto(page.url());
    await press(second, "Settings");
    await second.getByLabel("Temperature").fill("0.5");
    await page.selectOption("#model", { label: "large · mock" });
    await configure(page, { "System prompt": "New rule." });
    await shows(second, "#model :checked", "large · mock");
    await press(second, "Save");
    await second.locator("#settings").waitFor({ state: "hidden" });
    const { body } = await talk("Two", "Yes.");
    assert.deepEqual(
      [body.model, body.temperature, body.messages[0].content],
      ["large", 0.5, "New rule."],
    );
    for (const tab of [page, second]) await shows(tab, ".aside.system .clipped", "New rule.");
  },
);

scenario(
  "another provider is asked for a model of its own",
  async ({ page, talk }) => {
    await page.selectOption("#model", { label: "large · mock" });
    await talk("One", "Yes.");
    await press(page, "Settings");
    await page.selectOption("#provider", "other");
    await press(page, "Save");
    await shows(page, "#model :checked", "tiny · other");
    assert.equal((await talk("Two", "Yes.")).body.model, "tiny");
  },
  { config: SECOND_PROVIDER },
);

scenario(
  "a session chosen in an outage opens when it ends, and the errors go",
  async ({ page, service, talk }) => {
    await talk("One", "Yes.");
    await page.getByRole("link", { name: "New session" }).click();
    await page.locator("#welcome").waitFor();
    await service.kill();
    await page.locator("#sessions a").click();
    await page.getByText("will open when the server answers").waitFor();
    await press(page, "Session actions");
    await press(page, "Fork");
    await page.locator("#notice").getByText("cannot be reached").waitFor();
    await service.serve();
    await shows(page, ".message.user", "One");
    await shows(page, ".banner:visible, .notice:visible");
    await talk("Two", "Again.");
    await shows(page, ANSWERS, "Yes.", "Again.");
  },
);

scenario(
  "the text so far outlasts Ctrl-C, and keeps its formatting",
  async ({ page, service, ask }) => {
    (await ask("Count")).say("**one** two");
    await shows(page, ANSWERS, "**one** two");
    await service.kill("SIGINT");
    await page.locator("#offline").waitFor();
    await setTimeout(300);
    assert.match(await page.textContent(ANSWERS), /one.* two/);
    await service.serve();
    await shows(page, "#transcript strong", "one");
    await shows(page, ANSWERS, "one two");
    await shows(page, "#stop:visible");
  },
);

scenario(
  "a deleted session leaves the screen, also if that was in an outage",
  async ({ page, service, talk, context }) => {
    await talk("One", "Yes.");
    await service.call("session.delete", { sessionId: sessionIn(page) });
    await shows(page, "#trouble, .message", "This session has been deleted, or never existed.");
    await page.getByRole("link", { name: "New session" }).click();
    await page.locator("#welcome").waitFor();
    await talk("Two", "Yes.");
    await context.setOffline(true);
    await service.kill();
    await service.serve();
    await service.call("session.delete", { sessionId: sessionIn(page) });
    await context.setOffline(false);
    await shows(page, "#title, #sessions a, .message", "No such session");
  },
);

scenario(
  "a token that no longer holds is said to be the trouble",
  async ({ page, service, talk }) => {
    await talk("One", "Yes.");
    await service.kill();
    await service.serve("another");
    await page.locator("#signed-out").waitFor();
    await page.reload();
    await page.locator("#signed-out").waitFor();
    assert.ok(await page.locator("#offline").isHidden());
  },
);

scenario(
  "the trajectory follows an answer, and then a call that waits",
  async ({ page, service, ask }) => {
    (await ask("Echo")).response.writeHead(500).end();
    await page.getByRole("link", { name: "Trajectory" }).click();
    const reply = (await service.nextReply()).say("Let me");
    await shows(page, "#unfinished :is(.badge, .clipped)", "streaming", "Let me");
    await page.locator(".bar.assistant.open").waitFor();
    reply.send({ tool_calls: [MCP.call(0, "ping")] }).finish();
    await shows(page, "#unfinished .clipped", "mcp__all__echo waits for approval");
    await page.locator(".bar.tool.open").waitFor();
    await shows(page, "#sessions .waits", "Waits for approval");
    assert.ok(
      await page
        .locator("#event-pane")
        .evaluate((it) => it.scrollHeight - it.scrollTop - it.clientHeight < 2),
    );
    await page.getByRole("link", { name: /^3 tokens/ }).click();
    await shows(page, "#inspector h2", "Turn 1, step 1: answered");
    await shows(page, ".tokens .plain", "Let me", '{"message":"ping"}');
  },
  { config: MCP.config, viewport: { width: 1000, height: 400 } },
);

scenario(
  "a wait after the last token is a stall, on the same clock as the heading",
  async ({ page, ask }) => {
    const reply = (await ask("Count")).say("one two");
    await setTimeout(1200);
    reply.finish();
    await page.getByRole("link", { name: "Tokens" }).click();
    await page.locator(".verdict button").first().click();
    await shows(page, ".token[aria-current]", "end");
    const end = await page.textContent(".chart .spread > :last-child");
    assert.ok((await page.textContent("#inspected > .remark")).endsWith(`end after ${end}`));
  },
);

scenario("one report says what each import did, and what it lacks", async ({ page }) => {
  const image = { type: "image", attachment: { attachmentId: `sha256:${"0".repeat(64)}` } };
  const log = oldLog(1).replace('{"type":"text","text":"Question 1"}', JSON.stringify(image));
  await drop(page, "old.jsonl", log);
  await shows(page, "#import-report b", "1 session imported, 1 attachment missing.");
  const files = Array.from({ length: 20 }, (_, at) => ({
    name: `${at}.jsonl`,
    mimeType: "text/plain",
    buffer: Buffer.from(at === 7 ? "oops\n" : log),
  }));
  let resume;
  const held = new Promise((resolve) => (resume = resolve));
  await page.route(/name=3\.jsonl/, (route) => held.then(() => route.continue()));
  await page.setInputFiles("#import-files", files);
  await shows(page, "#import-report b", "Importing file 4 of 20…");
  assert.ok(await page.locator("progress").evaluate((bar) => bar.position > 0 && bar.position < 1));
  resume();
  await page.getByText("19 sessions already here, 1 log failed").waitFor();
  assert.match(await page.textContent("#import-report .failed"), /^7\.jsonl: /);
  assert.equal(await page.locator(".notice:visible").count(), 1);
});

scenario(
  "an unfinished v0 answer is shown, and its fork does not call the turn complete",
  async ({ page, service, open }) => {
    const cut = oldLog(2).trimEnd().split("\n");
    cut.splice(
      -3,
      3,
      JSON.stringify({
        type: "turn/end",
        seq: 19,
        time: 30_000,
        data: { turn: 2, reason: { kind: "aborted" } },
      }),
    );
    await service.post("session.import", `${cut.join("\n")}\n`);
    await open("session=old");
    await shows(page, ".cut .markdown", "你好 there");
    await press(page, "Session actions");
    await press(page, "Fork");
    await page.getByRole("link", { name: "Forked from" }).waitFor();
    await shows(page, ".turn-end .remark", "", "Stopped.");
    await page.getByRole("link", { name: "Trajectory" }).click();
    await page.getByRole("link", { name: "Inspect" }).click();
    await page.getByText("copied here as text").waitFor();
    assert.doesNotMatch(await page.textContent("#trajectory"), /0 tokens/);
  },
);
