// Finding a place, and what the page shows about it.

import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";
import { shows } from "./harness.js";
import { longLog } from "./logs.js";
import { ANSWERS, press, scenario, sessionIn } from "./scenario.js";

/** Waits until an element with this text is within the window. */
async function inView(page, selector, text) {
  const isSeen = ([selector, text]) =>
    [...document.querySelectorAll(selector)].some((element) => {
      const { top, bottom } = element.getBoundingClientRect();
      return element.textContent.startsWith(text) && top >= 40 && bottom <= innerHeight;
    });
  await page.waitForFunction(isSeen, [selector, text]);
}

scenario(
  "any place in 3,000 turns is one step away, and few of them are drawn",
  async ({ page, service, open }) => {
    await service.post("session.import", longLog(3000));
    await open("session=long&seq=8");
    await inView(page, ".message.user", "Question 2.");
    await page.reload();
    await inView(page, ".message.user", "Question 2.");
    for (const [target, text] of [
      ["1500", "Question 1500."],
      ["#602", "Question 101."],
    ]) {
      await page.fill("#jump-target", target);
      await page.keyboard.press("Enter");
      await inView(page, ".message.user", text);
    }
    await page.focus("#chat");
    for (const [key, text] of [
      ["End", "Question 3000."],
      ["Home", "Question 1."],
    ]) {
      await page.keyboard.press(key);
      await inView(page, ".message.user", text);
    }
    assert.ok((await page.locator("#transcript > *").count()) < 100);

    await page.getByRole("link", { name: "Trajectory" }).click();
    await page.locator(".bar.assistant").first().waitFor();
    const track = page.locator(".track").nth(1);
    await track.click({ position: { x: (await track.boundingBox()).width / 2, y: 5 } });
    assert.match(await page.textContent("#inspector h2"), /^Turn 1(49|50)\d,/);
    await inView(page, "#events .selected", "");
    assert.ok((await page.locator("#events > *").count()) < 200);
  },
);

scenario(
  "scrolling up moves the text by just that much, while heights are corrected",
  async ({ page, service, open }) => {
    await service.post("session.import", longLog(200));
    await open("session=long");
    await inView(page, ".message.user", "Question 200.");
    await page.locator("#chat").hover();
    for (let step = 0; step < 12; step++) {
      await page.waitForFunction(() => !document.querySelector("#transcript [aria-busy]"));
      const mark = await page.evaluateHandle(() =>
        [...document.querySelectorAll(".line")].find((it) => it.getBoundingClientRect().top > 60),
      );
      const top = await mark.evaluate((line) => line.getBoundingClientRect().top);
      await page.mouse.wheel(0, -300);
      await page.waitForFunction(
        ([line, top]) => Math.abs(line.getBoundingClientRect().top - top - 300) < 3,
        [mark, top],
      );
    }
  },
);

scenario(
  "a search leads to the place, over everything or within a session",
  async ({ page, service, ask }) => {
    await service.post("session.import", longLog(300));
    (await ask("Think")).say("Answer 42 is 深度 hidden", "reasoning_content").say("Done.").finish();
    await page.locator(".turn-end").waitFor();
    await page.keyboard.press("Control+k");
    await page.keyboard.type("answer 42");
    await shows(page, ".hit mark", "Answer 42", "Answer 42");
    await page.locator(".hit").last().press("Enter");
    await inView(page, ".selected p", "Answer 42.");
    await page.locator(".hit").first().press("Enter");
    await inView(page, ".selected .reasoning[open] .plain", "Answer 42 is");
    assert.deepEqual(await page.evaluate(() => [...CSS.highlights.get("in-chat")].map(String)), [
      "Answer 42",
    ]);
    await press(page, "Find");
    await shows(page, ".hit > .clipped", "Think");
  },
);

scenario(
  "forks are under their parent, filters narrow, and a recording appears live",
  async ({ page, service, talk }) => {
    await talk("Parent", "Yes.");
    await service.call("session.fork", { sessionId: sessionIn(page) });
    await shows(
      page,
      "#sessions :is(.depth0, .depth1) a > .clipped:first-child",
      "Parent",
      "Parent (fork)",
    );
    await press(page, "Sessions under Parent");
    await shows(page, "#sessions .depth1");
    await page.getByText("Filters").click();
    await page.getByLabel("Kind").selectOption("recorded");
    await shows(page, "#sessions li", "No session matches.");
    const relayed = fetch(new URL("/proxy/mock/chat/completions", service.url), {
      method: "POST",
      headers: { authorization: "Bearer token" },
      body: JSON.stringify({
        model: "small",
        stream: true,
        messages: [{ role: "user", content: "From an SDK" }],
      }),
    }).then((response) => response.text());
    const reply = (await service.nextReply()).say("Relayed ");
    await page.getByRole("link", { name: /From an SDK/ }).click();
    await shows(page, ".streaming", "Relayed");
    await page.keyboard.press("Escape");
    await setTimeout(200);
    reply.say("live.").finish();
    await relayed;
    await shows(page, `#transcript ${ANSWERS}`, "Relayed live.");
  },
);

scenario(
  "a request shows what changed, and a rerun stands beside the original",
  async ({ page, service, talk }) => {
    await talk("One", "Yes.");
    await talk("Two", "Small says.");
    await shows(page, `#transcript ${ANSWERS}`, "Yes.", "Small says.");
    await page.getByRole("link", { name: "Tokens" }).last().click();
    await page.getByRole("link", { name: "Request" }).click();
    await shows(page, ".change code", "messages[1]", "messages[2]");
    assert.equal(JSON.parse(await page.locator(".change ins").last().textContent()).content, "Two");
    await page.getByRole("link", { name: "Rerun" }).click();
    await page.selectOption("#rerun-model", { label: "large · mock" });
    await press(page, "Rerun");
    const reply = (await service.nextReply()).say("Large ");
    await shows(page, ".column .markdown", "Small says.", "Large");
    reply.say("says.").finish();
    await page.reload();
    await shows(
      page,
      ".column :is(h2, .markdown)",
      "Original: small",
      "Small says.",
      "Rerun: large",
      "Large says.",
    );
    await press(page, "Rerun");
    (await service.nextReply()).say("Half");
    await page.locator("#stop-reruns").waitFor();
    await page.keyboard.press("Escape");
    await page.locator(".column").getByText("Stopped.").waitFor();
  },
);

scenario(
  "the overview leads from a bar to its attempts, and on to one of them",
  async ({ page, service, ask }) => {
    (await ask("One")).response.writeHead(500).end();
    (await service.nextReply()).say("Yes.").finish();
    await page.locator(".turn-end").waitFor();
    await page.getByRole("link", { name: "Overview" }).click();
    await page.getByRole("link", { name: "small, Tokens: 120" }).waitFor();
    await page.getByRole("link", { name: "Failures", exact: true }).click();
    await page.locator(".days.failures a").click();
    await shows(page, "#attempts td:first-of-type", "SERVER");
    await page.locator("#attempts a").click();
    await shows(page, "#inspector h2", "Turn 1, step 1: failed");
  },
);
