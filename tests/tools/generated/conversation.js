// A conversation through the types that openapi-typescript generates. It prints the answer.
//
// node conversation.js URL TOKEN

import assert from "node:assert/strict";
import { on, once } from "node:events";
import createClient from "openapi-fetch";
import WebSocket from "ws";

/** @import { components, paths } from "../../../src/web/api.js" */
/** @typedef {components["schemas"]} Schemas */

const [baseUrl, token] = process.argv.slice(2);
const headers = { authorization: `Bearer ${token}` };
/** @type {import("openapi-fetch").Client<paths>} */
const client = createClient({ baseUrl, headers });

/**
 * @template Value
 * @param {{data?: {result: {value: Value}}, error?: Schemas["ErrorResponse"]}} reply
 */
function valueOf({ data, error }) {
  assert(data, error?.result.error.message);
  return data.result.value;
}

const tools = [{ name: "clock", parameters: { type: "object", properties: {} } }];
const { sessionId } = valueOf(
  await client.POST("/api/session.create", { body: { payload: { tools } } }),
);
valueOf(
  await client.POST("/api/session.configure", {
    body: { payload: { sessionId, system: "Be brief." } },
  }),
);

const socket = new WebSocket(`${baseUrl.replace("http", "ws")}/api/events.mux`, { headers });
const messages = on(socket, "message");
await once(socket, "open");
/** @type {Schemas["ClientMessage"]} */
const subscribe = { type: "subscribe", sessionId, afterSeq: -1 };
socket.send(JSON.stringify(subscribe));

for await (const [message] of messages) {
  /** @type {Schemas["MuxFrame"]} */
  const frame = JSON.parse(String(message));
  if (frame.type === "session/subscribed") {
    const body = { payload: { sessionId, content: text("What time is it?") } };
    valueOf(await client.POST("/api/session.prompt", { body }));
  } else if (frame.type === "session/waiting") {
    for (const { callId } of frame.waiting.calls) {
      const body = { payload: { sessionId, callId, content: text("12:00") } };
      valueOf(await client.POST("/api/session.toolResult", { body }));
    }
  } else if (frame.type === "session/event" && frame.event.type === "turn/end") {
    break;
  }
}
socket.close();

const about = { body: { payload: { sessionId } } };
assert.equal(valueOf(await client.POST("/api/session.stats", about)).steps, 2);

const { events } = valueOf(await client.POST("/api/session.history", about));
for (const { event } of events) {
  if (!isAnswer(event)) continue;
  for (const block of event.data.message?.content ?? []) {
    if (block.type === "text") console.log(block.text);
  }
}

valueOf(await client.POST("/api/session.delete", about));
const { error } = await client.POST("/api/session.get", about);
assert.equal(error?.result.error.code, "session-not-found");

/**
 * An unknown event may have any `type`, so TypeScript cannot narrow by comparison alone.
 * @param {Schemas["LoggedEvent"]} event
 * @returns {event is Schemas["AssistantMessageEvent"]}
 */
function isAnswer(event) {
  return event.type === "assistant/message";
}

/**
 * @param {string} text
 * @returns {Schemas["ContentPart"][]}
 */
function text(text) {
  return [{ type: "text", text }];
}
