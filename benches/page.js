// Times the web page on the stores that `cargo bench --bench scale` leaves:
//
//     DSH_BINARY=target/release/dsh node benches/page.js target/tmp/scale/small target/tmp/scale/large

import { setTimeout } from "node:timers/promises";
import { Service, launchBrowser } from "../tests/browser/harness.js";

const [RUNS, JUMPS, DELTAS_PER_SECOND, SECONDS] = [5, 20, 2000, 15];

/** It runs in the page. @param {string} rows */
async function timeJump(rows) {
  const [before, started] = [document.querySelector(`${rows} .selected`), performance.now()];
  document.querySelector("#jump").requestSubmit();
  const isThere = () =>
    ![before, null].includes(document.querySelector(`${rows} .selected`)) &&
    !document.querySelector(`${rows} [aria-busy]`);
  while (!isThere()) await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return performance.now() - started;
}

/** @param {number[]} samples @param {number} share */
const percentile = (samples, share) =>
  samples.toSorted((a, b) => a - b)[Math.round((samples.length - 1) * share)].toFixed(0);

const browser = await launchBrowser();
for (const dataDir of process.argv.slice(2)) {
  const service = await Service.start({ dataDir });
  const page = await browser.newPage();
  await page.goto(String(service.url));

  // From the start of navigation to the frame after the last page is in the document.
  await page.addInitScript(() => {
    const look = () => {
      if (document.querySelector("#transcript .markdown"))
        requestAnimationFrame(() => (document.body.dataset.opened = `${performance.now()}`));
      else requestAnimationFrame(look);
    };
    look();
  });
  const openings = [];
  for (let run = 0; run < RUNS; run++) {
    await page.goto("about:blank");
    await page.goto(`${service.url?.origin}/#session=long`);
    openings.push(Number(await page.locator("body[data-opened]").getAttribute("data-opened")));
    await setTimeout(500);
  }

  // From Enter in the box to the frame after the event's rows have been read and drawn.
  const jumps = {};
  const { lastSeq } = await service.call("session.get", { sessionId: "long" });
  for (const [view, rows] of [
    ["Chat", "#transcript"],
    ["Trajectory", "#events"],
  ]) {
    await page.getByRole("link", { name: view, exact: true }).click();
    await setTimeout(1000);
    jumps[view] = [];
    for (let run = 0; run < JUMPS; run++) {
      await page.fill(
        "#jump-target",
        `#${Math.floor(((run * 0.618 + view.length / 7) % 1) * lastSeq)}`,
      );
      jumps[view].push(await page.evaluate(timeJump, rows));
    }
  }

  // From each key's press to the frame after it, while an answer pours in.
  await page.getByRole("link", { name: "New session" }).click();
  await page.locator("#welcome").waitFor();
  await page.keyboard.type("Go.\n");
  const reply = await service.nextReply();
  const delays = await page.evaluateHandle(() => {
    /** @type {number[]} */
    const delays = [];
    addEventListener("keydown", ({ timeStamp }) =>
      requestAnimationFrame(() =>
        window.setTimeout(() => delays.push(performance.now() - timeStamp)),
      ),
    );
    return delays;
  });
  const typing = page.keyboard.type("typing ".repeat((SECONDS * 1000) / 7 / 120), { delay: 100 });
  for (
    let [sent, started] = [0, performance.now()];
    sent < SECONDS * DELTAS_PER_SECOND;
    await setTimeout(5)
  ) {
    for (; sent < ((performance.now() - started) / 1000) * DELTAS_PER_SECOND; sent++) {
      const field = sent < (SECONDS * DELTAS_PER_SECOND) / 2 ? "reasoning_content" : "content";
      reply.send({ [field]: sent % 90 === 89 ? ".\n\n" : ` w${sent % 97}` });
    }
  }
  await typing;
  const keys = await delays.jsonValue();
  console.log(
    `${dataDir}: 2,000 steps open in ${percentile(openings, 0.5)} ms; a key shows in ${percentile(keys, 0.5)} ms, p99 ${percentile(keys, 0.99)} ms`,
  );
  for (const [view, times] of Object.entries(jumps))
    console.log(
      `a jump in ${view}: ${percentile(times, 0.5)} ms, at most ${percentile(times, 1)} ms`,
    );
  await page.close();
  await service.stop();
}
await browser.close();
