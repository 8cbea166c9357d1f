// What the tests of the page share.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { fileURLToPath } from "node:url";
import { Service, launchBrowser } from "./harness.js";

export let browser;
before(async () => (browser = await launchBrowser()));
after(() => browser.close());

/** Runs `body` with a fresh service and an open page, on which no script may fail. */
export function scenario(name, body, { config, viewport, prepare } = {}) {
  test(name, { timeout: 90_000 }, async () => {
    const service = await Service.start({ config });
    const context = await browser.newContext({
      viewport,
      permissions: ["clipboard-read", "clipboard-write"],
    });
    const faults = [];
    context.on("weberror", (fault) => faults.push(fault.error().stack));
    context.setDefaultTimeout(20_000);
    try {
      const page = await context.newPage();
      await prepare?.(page);
      await page.goto(service.url.href);
      const ask = async (prompt) => {
        await page.locator("#prompt").fill(prompt);
        await page.keyboard.press("Enter");
        return service.nextReply();
      };
      /** A whole turn, after which the session is idle. */
      const talk = async (prompt, answer) => {
        const reply = await ask(prompt);
        await page.locator("#stop").waitFor();
        reply.say(answer).finish();
        await page.locator("#stop").waitFor({ state: "hidden" });
        return reply;
      };
      const open = (hash) => page.goto(`${service.url.origin}/#${hash}`);
      await body({ page, service, context, ask, talk, open });
      assert.deepEqual(faults, []);
    } finally {
      await context.close();
      await service.stop();
    }
  });
}

export const ANSWERS = ".assistant > .markdown";
export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

export async function drop(page, name, text) {
  const dataTransfer = await page.evaluateHandle(
    ([name, text]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([text], name));
      return transfer;
    },
    [name, text],
  );
  await page.dispatchEvent("body", "drop", { dataTransfer });
}

export function sessionIn(page) {
  return new URLSearchParams(new URL(page.url()).hash.slice(1)).get("session");
}

const mcpServer = new URL("../../node_modules/.bin/mcp-server-everything", import.meta.url);
/** The config of a tool that needs approval, and a call to it. */
export const MCP = {
  config: `[mcp.all]\ncommand = '${fileURLToPath(mcpServer)}'`,
  call: (index, message) => ({
    index,
    id: `c${index}`,
    function: { name: "mcp__all__echo", arguments: JSON.stringify({ message }) },
  }),
};
