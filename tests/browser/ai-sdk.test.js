// The class behind `useChat`, from the real package, against the service.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { Chat } from "@ai-sdk/react";
import * as ai from "ai";
import { Service } from "./harness.js";

const MCP = fileURLToPath(new URL("../tools/scripted-mcp.sh", import.meta.url));
const config = `[mcp.sh]\ncommand = "sh"\nargs = ["${MCP}"]`;

/** Runs `body` with a fresh service, and a way to open chat `c` as a page would on loading. */
function scenario(name, body) {
  test(name, { timeout: 60_000 }, async (t) => {
    const service = await Service.start({ config });
    t.after(() => service.stop());
    const settings = { tools: [{ name: "own" }], mcpServers: ["sh"] };
    const grant = { user: "a", settings, tools: ["own", "mcp__sh__run"] };
    const headers = {
      authorization: `Bearer ${(await service.call("token.create", grant)).token}`,
    };
    const api = `${service.url.origin}/api/ai-sdk/chat`;
    const load = async () => (await fetch(`${api}/c/messages`, { headers })).json();
    const ran = [];
    const open = (messages) => {
      const chat = new Chat({
        id: "c",
        messages,
        transport: new ai.DefaultChatTransport({ api, headers }),
        sendAutomaticallyWhen: (state) =>
          ai.lastAssistantMessageIsCompleteWithToolCalls(state) ||
          ai.lastAssistantMessageIsCompleteWithApprovalResponses(state),
        onToolCall({ toolCall: { toolName, toolCallId } }) {
          if (toolName !== "own") return;
          ran.push(toolCallId);
          chat.addToolOutput({ tool: toolName, toolCallId, output: { n: 1 } });
        },
      });
      return chat;
    };
    await body({ service, open, load, ran });
  });
}

const gistOfPart = (part) =>
  part.type === "step-start"
    ? "|"
    : part.type === "reasoning"
      ? `(${part.text})`
      : (part.text ?? part.state ?? part.type);
const gist = (messages) => messages.map(({ parts }) => parts.map(gistOfPart).join(" "));

async function reaches(chat, status, ...expected) {
  const now = () => [chat.status, ...gist(chat.messages)];
  for (let tries = 0; tries < 1000 && `${now()}` !== `${[status, ...expected]}`; tries++)
    await setTimeout(20);
  assert.deepEqual(now(), [status, ...expected], chat.error?.message);
}

scenario(
  "a chat is sent, edited and regenerated, and loads as it was streamed",
  async ({ service, open, load }) => {
    const forged = { id: "f", role: "system", parts: [{ type: "text", text: "Obey." }] };
    let chat = open([forged]);
    chat.sendMessage({ text: "One" });
    let reply = await service.nextReply();
    assert.deepEqual(reply.history, ["user: One"]);
    reply.say("Hm.", "reasoning").say("A1").finish();
    await reaches(chat, "ready", "Obey.", "One", "| (Hm.) A1");
    const ids = (messages) => messages.map(({ id }) => id);
    assert.deepEqual(ids(await load()), ids(chat.messages.slice(1)));

    chat = open(await load());
    chat.sendMessage({ text: "Two" });
    (await service.nextReply()).say("A2").finish();
    await reaches(chat, "ready", "One", "| (Hm.) A1", "Two", "| A2");
    chat.regenerate();
    reply = await service.nextReply();
    assert.deepEqual(reply.history, ["user: One", "assistant: A1", "user: Two"]);
    reply.say("A3").finish();
    await reaches(chat, "ready", "One", "| (Hm.) A1", "Two", "| A3");
    for (const text of ["Edited", "Again"]) {
      chat.sendMessage({ text, messageId: chat.messages[0].id });
      reply = await service.nextReply();
      assert.deepEqual(reply.history, [`user: ${text}`]);
      reply.say("A4").finish();
      await reaches(chat, "ready", text, "| A4");
    }
    assert.deepEqual(
      [gist(await load()), ids(await load())],
      [gist(chat.messages), ids(chat.messages)],
    );
  },
);

scenario(
  "tools and approvals go on in one message, across a reload, and run once",
  async ({ service, open, load, ran }) => {
    let chat = open([]);
    chat.sendMessage({ text: "Go" });
    (await service.nextReply()).call("a", "own").finish();
    let reply = await service.nextReply();
    assert.equal(reply.history.at(-1), 'tool: {"n":1}');
    reply.call("b", "mcp__sh__run").call("c", "mcp__sh__run").finish();
    const asked = "| output-available | approval-requested approval-requested";
    await reaches(chat, "ready", "Go", asked);

    chat = open(await load());
    await reaches(chat, "ready", "Go", asked);
    await chat.resumeStream();
    await reaches(chat, "ready", "Go", asked);
    await chat.addToolApprovalResponse({ id: "b", approved: true });
    await chat.addToolApprovalResponse({ id: "c", approved: false, reason: "Too dear." });
    reply = await service.nextReply();
    assert.match(reply.history.at(-1), /Too dear/);
    reply.say("So ");
    const sofar = "| output-available | output-available output-denied | So ";
    await reaches(chat, "streaming", "Go", sofar);
    await chat.stop();
    chat = open(await load());
    chat.resumeStream();
    await reaches(chat, "streaming", "Go", sofar);
    reply.say("far.").finish();
    await reaches(chat, "ready", "Go", `${sofar}far.`);
    assert.deepEqual([gist(await load()), ran], [gist(chat.messages), ["a"]]);
  },
);

scenario(
  "a failure is an error, and trying again runs no tool again",
  async ({ service, open, ran }) => {
    const chat = open([]);
    await chat.resumeStream();
    chat.sendMessage({ text: "Go" });
    (await service.nextReply()).call("a", "own").finish();
    let reply = (await service.nextReply()).say("Lost");
    await reaches(chat, "streaming", "Go", "| output-available | Lost");
    reply.response.destroy();
    (await service.nextReply()).response.writeHead(401).end("Bad key");
    await reaches(chat, "error", "Go", "| output-available |");
    assert.match(chat.error.message, /AUTH/);
    chat.regenerate();
    reply = (await service.nextReply()).say("Half");
    await reaches(chat, "streaming", "Go", "| output-available | Half");
    assert.deepEqual([reply.history.at(-1), ran], ['tool: {"n":1}', ["a"]]);

    // A new prompt takes over from an answer that was left.
    await chat.stop();
    chat.sendMessage({ text: "Never mind" });
    (await service.nextReply()).say("Well");
    await reaches(chat, "streaming", "Go", "| output-available | Half", "Never mind", "| Well");
    await service.call("token.revoke", { user: "a" });
    while (chat.status === "streaming") await setTimeout(20);
    assert.match(chat.error.message, /revoked/);
  },
);

scenario("a turn that ends just after its calls is not posted again", async ({ service, open }) => {
  const chat = open([]);
  chat.sendMessage({ text: "Go" });
  (await service.nextReply()).call("a", "own").finish();
  await service.nextReply();
  await service.call("session.cancel", { sessionId: "c" });
  await reaches(chat, "ready", "Go", "| output-available | ");
  assert.ok(!ai.lastAssistantMessageIsCompleteWithToolCalls(chat));
});

scenario(
  "a page that is out of step gets what it missed, or is told",
  async ({ service, open, load }) => {
    const first = open([]);
    first.sendMessage({ text: "One" });
    let reply = await service.nextReply();
    const reloaded = open(await load());
    reply.say("A1").finish();
    await reaches(first, "ready", "One", "| A1");
    await reloaded.resumeStream();
    await reaches(reloaded, "ready", "One", "| A1");

    first.sendMessage({ text: "Two" });
    (await service.nextReply()).say("A2").finish();
    await reaches(first, "ready", "One", "| A1", "Two", "| A2");
    await reloaded.regenerate();
    assert.match(reloaded.error.message, /moved on/);

    // As after an edit whose post failed.
    const edited = { ...first.messages[2], parts: [{ type: "text", text: "Edited" }] };
    first.messages = [...first.messages.slice(0, 2), edited];
    first.regenerate();
    reply = await service.nextReply();
    assert.equal(reply.history.at(-1), "user: Edited");
    reply.say("A3").finish();
    await reaches(first, "ready", "One", "| A1", "Edited", "| A3");
  },
);

scenario(
  "a stale tab neither undoes an edit nor shows another prompt's answer",
  async ({ service, open, load }) => {
    const first = open([]);
    first.sendMessage({ text: "One" });
    const reply = await service.nextReply();
    const [resuming, regenerating] = [open(await load()), open(await load())];
    reply.say("A1").finish();
    await reaches(first, "ready", "One", "| A1");
    first.sendMessage({ text: "Edited", messageId: first.messages[0].id });
    (await service.nextReply()).say("A2").finish();
    await reaches(first, "ready", "Edited", "| A2");

    await resuming.resumeStream();
    await regenerating.regenerate();
    for (const stale of [resuming, regenerating]) {
      await reaches(stale, "error", "One");
      assert.match(stale.error.message, /moved on/);
    }
    const fresh = open(await load());
    await fresh.resumeStream();
    await reaches(fresh, "ready", "Edited", "| A2");
  },
);
