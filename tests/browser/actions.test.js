// An action hits what it was meant for, once, and typed text is never lost.

import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";
import { PIXEL, shows } from "./harness.js";
import { oldLog } from "./logs.js";
import { ANSWERS, MCP, drop, press, scenario, sessionIn } from "./scenario.js";

const IMAGE = { name: "dot.png", mimeType: "image/png", buffer: PIXEL };

/** Two clicks at one spot, as far apart as a slow double click. */
async function doubleClick(page, name) {
  const target = page.getByRole("button", { name, exact: true }).first();
  await target.hover();
  for (const clickCount of [1, 2]) {
    await page.mouse.down({ clickCount });
    await page.mouse.up({ clickCount });
    await setTimeout(250);
  }
}

const holds = (page, text) =>
  page.waitForFunction((text) => document.querySelector("#prompt").value === text, text);

scenario(
  "a double click approves one call",
  async ({ page, service, ask }) => {
    (await ask("Echo")).send({ tool_calls: [MCP.call(0, "a"), MCP.call(1, "b")] }).finish();
    await shows(page, ".ask pre", '{"message":"a"}', '{"message":"b"}');
    await doubleClick(page, "Allow");
    const { calls } = await service.call("session.pending", { sessionId: sessionIn(page) });
    assert.deepEqual(
      calls.map(({ callId }) => callId),
      ["c1"],
    );
  },
  { config: MCP.config },
);

scenario("a double click stops one turn, and makes one fork", async ({ page, service, ask }) => {
  (await ask("First")).say("Half");
  await shows(page, ANSWERS, "Half");
  await page.keyboard.type("Second\n");
  await shows(page, ".queued .clipped", "Second");
  await doubleClick(page, "Stop");
  (await service.nextReply()).say("Whole").finish();
  await shows(page, ".turn-end .remark", "Stopped.", "");
  await doubleClick(page, "Fork from here");
  assert.equal((await service.call("session.list", {})).items.length, 2);
});

scenario(
  "a draft stays with its session, through a reload and a withdrawal",
  async ({ page, ask }) => {
    (await ask("First")).say("Working");
    await shows(page, ANSWERS, "Working");
    const long = "A long prompt. ".repeat(100);
    await page.fill("#prompt", long);
    await page.setInputFiles("#files", IMAGE);
    await page.getByRole("link", { name: "New session" }).click();
    await holds(page, "");
    await shows(page, "#attachments button");
    await page.goBack();
    await page.reload();
    await holds(page, long);
    await press(page, "Queue");
    await holds(page, "");
    await press(page, "Withdraw");
    await holds(page, long);
    await page.getByRole("button", { name: "Remove dot.png" }).waitFor();
  },
);

scenario(
  "a prompt outlives a tab that closes in an outage",
  async ({ page, service, context, talk }) => {
    await talk("One", "Yes.");
    await service.kill();
    await page.keyboard.type("Keep me\n");
    await page.getByText("Not sent yet").waitFor();
    const url = page.url();
    await page.close();
    await service.serve();
    const later = await context.newPage();
    await later.goto(url);
    await press(later, "Send now");
    assert.equal((await service.nextReply()).history.at(-1), "user: Keep me");
    await shows(later, ".message.user", "One", "Keep me");
  },
);

scenario(
  "a refusal keeps what was typed, and leaves no empty session",
  async ({ page, service, talk }) => {
    await page.setInputFiles("#files", { ...IMAGE, buffer: Buffer.from("no image") });
    await page.fill("#prompt", "Look");
    await press(page, "Send");
    await page.locator("#notice .error").waitFor();
    await holds(page, "Look");
    await shows(page, "#sessions li", "No sessions yet.");
    await setTimeout(300);
    assert.deepEqual((await service.call("session.list", {})).items, []);
    await press(page, "Remove dot.png");
    await talk("One", "Yes.");
    await press(page, "Settings");
    await page.getByLabel("System prompt").fill("Long and careful.");
    await page.getByLabel("Output cap").fill("99999999999");
    await press(page, "Save");
    await page.locator("#settings .failed").waitFor();
    assert.equal(await page.getByLabel("System prompt").inputValue(), "Long and careful.");
  },
);

scenario(
  "small scrolls leave a streaming answer, and Esc stops it from anywhere",
  async ({ page, ask }) => {
    const reply = (await ask("Go")).say("Line.\n\n".repeat(80));
    const pouring = setInterval(() => reply.say("More.\n\n"), 30);
    try {
      await page.getByText("More.").first().waitFor();
      await page.locator("#chat").hover();
      for (let step = 0; step < 5; step++) {
        await page.mouse.wheel(0, -8);
        await setTimeout(60);
      }
      await page.locator("#latest").waitFor();
      const top = () => page.locator("#chat").evaluate((chat) => chat.scrollTop);
      const before = await top();
      await setTimeout(400);
      assert.equal(await top(), before);
    } finally {
      clearInterval(pouring);
    }
    await page.getByRole("link", { name: "Trajectory" }).click();
    await page.keyboard.press("Escape");
    await page.locator("#events").getByText("Stopped.").waitFor();
  },
);

/** Presses Tab until the focus is on the control with this text, and then Enter. */
async function byKeyboard(page, text) {
  await page.getByText(text, { exact: true }).first().waitFor();
  await page.waitForFunction(() => !document.querySelector("[aria-disabled], .running"));
  for (let presses = 0; presses < 80; presses++) {
    await page.keyboard.press("Tab");
    const isThere = (text) => document.activeElement.textContent === text;
    if (await page.evaluate(isThere, text)) return page.keyboard.press("Enter");
  }
  assert.fail(`${text} cannot be reached`);
}

scenario(
  "try again, regenerate and edit, by keyboard and with a file",
  async ({ page, service }) => {
    await page.setInputFiles("#files", {
      name: "notes.md",
      mimeType: "",
      buffer: Buffer.from("甲乙"),
    });
    await page.keyboard.type("Old\n");
    (await service.nextReply()).response.writeHead(400).end("no");
    for (const [control, answer] of [
      ["Try again", "First."],
      ["Regenerate", "Second."],
    ]) {
      await byKeyboard(page, control);
      (await service.nextReply()).say(answer).finish();
      await shows(page, `#transcript ${ANSWERS}`, answer);
    }
    await byKeyboard(page, "Edit");
    await holds(page, "Old");
    await page.keyboard.type(" and new\n");
    const edited = (await service.nextReply()).say("Third.");
    edited.finish();
    assert.match(JSON.stringify(edited.body.messages), /Old and new.*甲乙/);
    await shows(page, `.user .plain, #transcript ${ANSWERS}`, "Old and new", "Third.");
    await byKeyboard(page, "Earlier versions");
    await shows(page, ANSWERS, "First.", "Second.", "Third.");
  },
);

scenario(
  "a summary is marked, and an edit from before it goes to a fork",
  async ({ page, service, talk }) => {
    await talk("One", "A long answer. ".repeat(50));
    await talk("Two", "Yes.");
    const original = sessionIn(page);
    const summarised = service.call("session.summarise", { sessionId: original });
    (await service.nextReply()).say("In short.").finish();
    await summarised;
    await page.getByText("a summary in place of 2 earlier messages").click();
    await page.getByText("In short.").waitFor();
    await page.getByRole("button", { name: "Edit" }).first().click();
    await holds(page, "One");
    await page.keyboard.type(" again\n");
    assert.deepEqual((await service.nextReply()).history, ["user: One again"]);
    await page.getByText("this is a fork").waitFor();
    assert.notEqual(sessionIn(page), original);
  },
);

/** Holds the calls to a method back until the function that it gives is called. */
async function holdBack(page, method) {
  let release;
  const released = new Promise((resolve) => (release = resolve));
  await page.route(`**/api/${method}*`, (route) => released.then(() => route.continue()));
  return release;
}

scenario(
  "a slow import or fork does not carry the user off in mid-sentence",
  async ({ page, talk }) => {
    await talk("One", "Yes.");
    const [finishImport, finishFork] = [
      await holdBack(page, "session.import"),
      await holdBack(page, "session.fork"),
    ];
    await press(page, "Fork from here");
    await page.getByRole("link", { name: "New session" }).click();
    await drop(page, "old.jsonl", oldLog(1));
    await page.fill("#prompt", "Mine");
    [finishImport, finishFork].forEach((finish) => finish());
    await shows(page, "#sessions span.clipped", "One", "One (fork)", "Question 1");
    await page.getByRole("link", { name: "Open" }).waitFor();
    assert.equal(sessionIn(page), null);
  },
);

scenario(
  "a model that is chosen before its session exists is the one asked",
  async ({ page, service, open }) => {
    const finishCreating = await holdBack(page, "session.create");
    await page.keyboard.type("One\n");
    await page.selectOption("#model", { label: "large · mock" });
    await page.keyboard.type("Two\n");
    finishCreating();
    for (const model of ["small", "large"]) {
      const reply = (await service.nextReply()).say("Yes.");
      assert.equal(reply.body.model, model);
      await page.locator("#stop").waitFor();
      await shows(page, ".unsent");
      reply.finish();
    }
    await service.post("session.import", oldLog(1));
    await open("session=old");
    await page.getByRole("button", { name: "Regenerate" }).waitFor();
    await page.selectOption("#model", { label: "large · mock" });
    await page.reload();
    await shows(page, "#model :checked", "large · mock");
    await press(page, "Regenerate");
    assert.equal((await service.nextReply()).body.model, "large");
  },
);

scenario(
  "a prompt that another tab takes back is not sent, and leaves no session",
  async ({ page, service, context }) => {
    await page.route("**/api/session.prompt", (route) => route.abort());
    await page.keyboard.type("Wait\n");
    await page.getByText("Not sent yet").waitFor();
    const second = await context.newPage();
    await second.goto(page.url());
    await press(second, "Take back");
    await page.bringToFront();
    await holds(page, "Wait");
    await shows(page, ".unsent, #sessions a");
    assert.deepEqual((await service.call("session.list", {})).items, []);
  },
);
