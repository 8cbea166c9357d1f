// Every view, in light, in dark and on a phone. With DSH_PICTURES set to a folder, each is saved there.

import assert from "node:assert/strict";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import axe from "axe-core";
import { oldLog } from "./logs.js";
import { MCP, drop, press, scenario, sessionIn } from "./scenario.js";

const LOOKS = {
  light: { colorScheme: "light", width: 1200, height: 800 },
  dark: { colorScheme: "dark", width: 1200, height: 800 },
  phone: { colorScheme: "light", width: 375, height: 720 },
};

const ANSWER = String.raw`For $|x| < 1$ the series converges, and **注意：**其和为

$$
\sum_{n=0}^{\infty} x^n
=
\boxed{\frac{1}{1-x}}
$$

| $x$ | 说明 | sum |
|:-:|---|--:|
| $\tfrac12$ | 每一项都是前一项的一半<br>收敛很快 | 2 |

~~~python
def partial(x, n):  # see https://example.com
    return sum(x**k for k in range(n))
~~~`;

async function check(page, view, prepare = () => {}) {
  for (const [look, { colorScheme, ...size }] of Object.entries(LOOKS)) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize(size);
    await prepare(look);
    await page.waitForFunction(() => !document.querySelector("[aria-disabled], [aria-busy]"));
    await setTimeout(200);
    if (process.env.DSH_PICTURES)
      await page.screenshot({ path: join(process.env.DSH_PICTURES, `${view}-${look}.png`) });
    await page.evaluate(axe.source);
    const { violations } = await page.evaluate(() =>
      window.axe.run({ resultTypes: ["violations"] }),
    );
    const serious = violations.filter(
      ({ impact }) => impact === "serious" || impact === "critical",
    );
    assert.deepEqual(
      serious.map(
        ({ id, nodes }) => `${view}, ${look}: ${id}: ${nodes[0].html} ${nodes[0].failureSummary}`,
      ),
      [],
    );
    const overflows = (all) =>
      all.filter((it) => it.scrollWidth > it.clientWidth + 1).map((it) => it.id || it.tagName);
    assert.deepEqual(
      await page.locator("body, header, #chat, #event-pane, .sheet").evaluateAll(overflows),
      [],
      `${view}, ${look}`,
    );
  }
  await page.setViewportSize(LOOKS.light);
}

async function paced(reply, text, field) {
  for (const [at, word] of text.split(/(?<= )/).entries()) {
    await setTimeout(at === 22 ? 800 : (at * 37) % 60);
    reply.say(word, field);
  }
}

scenario(
  "the conversation has no serious fault for axe-core, and fits",
  async ({ page, service, ask }) => {
    await check(page, "welcome");
    (await ask("When does a geometric series converge?"))
      .send({ tool_calls: [MCP.call(0, "geometric series")] })
      .finish();
    await page.locator(".ask").waitFor();
    await check(page, "approval");
    await press(page, "Allow");
    (await service.nextReply())
      .say("State the condition first.", "reasoning_content")
      .say(ANSWER)
      .finish();
    await page.locator("#transcript .hl-keyword").first().waitFor();
    assert.equal(await page.locator("#transcript math").count(), 4);
    await check(page, "chat");
    const cell = await page.getByText("每一项").boundingBox();
    assert.ok(cell.width > 100, "Chinese is squeezed");
    await press(page, "Settings");
    await check(page, "settings");
    await press(page, "Cancel");
    await drop(page, "torn.jsonl", oldLog(2).replace('{"type":"step/end"', "oops"));
    await page.getByText("Filters").click();
    await page.fill("#query", "series");
    await page.keyboard.press("Enter");
    await page.locator(".hit").first().click();
    await check(page, "search", (look) => look === "phone" && page.click("#menu"));
  },
  { config: MCP.config },
);

scenario(
  "so have the trajectory, the reruns and the overview",
  async ({ page, service, ask, talk }) => {
    await talk("Hello", "Hello. What shall we work on?");
    (await ask("When does a geometric series converge?")).response.writeHead(503).end("overloaded");
    const reply = await service.nextReply();
    await paced(reply, "The ratio decides it, so state that first.", "reasoning_content");
    await paced(reply, ANSWER);
    reply.finish();
    await page.locator("#transcript math").first().waitFor();
    await page.getByRole("link", { name: "Trajectory" }).click();
    await check(page, "trajectory");
    await page.locator("a.inspect").last().click();
    await page.locator(".token").first().waitFor();
    await check(page, "inspector");
    const seq = new URLSearchParams(page.url()).get("seq");
    await page.goto(
      `${service.url.origin}/#session=${sessionIn(page)}&view=trajectory&seq=${seq - 3}&tab=request`,
    );
    await page.locator(".change").first().waitFor();
    await check(page, "request");
    await page.goto(`${service.url.origin}/#session=${sessionIn(page)}&view=compare&seq=${seq}`);
    await page.selectOption("#rerun-model", { label: "large · mock" });
    await press(page, "Rerun");
    const rerun = await service.nextReply();
    await paced(rerun, "Exactly when $|x| < 1$.");
    rerun.finish();
    await check(page, "compare");
    await page.getByRole("link", { name: "Overview" }).click();
    await page.locator(".plot a").first().waitFor();
    await check(page, "overview");
    await page.locator(".meter").first().click();
    await page.locator("#attempts table").waitFor();
    await check(page, "attempts");
  },
);
