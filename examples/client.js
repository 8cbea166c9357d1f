// Prompts, streams the answer, answers a tool call, and survives a dropped socket.
//
//     npm install ws
//     node client.js http://127.0.0.1:3090 TOKEN "What time is it?"

import { on, once } from "node:events";
import { setTimeout } from "node:timers/promises";
import WebSocket from "ws";

const [url, token, prompt] = process.argv.slice(2);
const headers = { authorization: `Bearer ${token}` };

/**
 * @param {string} method
 * @param {object} payload
 */
async function call(method, payload) {
  const response = await fetch(`${url}/api/${method}`, {
    method: "POST",
    headers,
    body: JSON.stringify({ payload }),
  });
  const { result } = await response.json();
  // After a reconnect, a call may have been answered already.
  if (!result.ok && result.error.code !== "call-not-waiting") throw new Error(result.error.message);
  return result.value;
}

const { sessionId } = await call("session.create", {
  tools: [{ name: "clock", description: "Gives the current time." }],
});
await call("session.prompt", { sessionId, content: [{ type: "text", text: prompt }] });

/** An attempt may fail, and a pipe cannot be told to disregard it. Only a terminal streams. */
const isLive = process.stdout.isTTY;
/** The last event seen. */
let afterSeq = -1;
/** The text of the current attempt, so far. */
let attemptText = "";

/** @param {string} text */
function add(text) {
  attemptText += text;
  if (isLive) process.stdout.write(text);
}

/** @param {boolean} isAnswer */
function endAttempt(isAnswer) {
  if (isAnswer && !isLive) process.stdout.write(attemptText);
  if (!isAnswer && isLive && attemptText) console.log("\n[dropped: that attempt failed]");
  attemptText = "";
}

/**
 * Adds what is new in a snapshot, or in an attempt's final event.
 * @param {{type: string, texts: string[]}[]} stream
 */
function catchUp(stream) {
  const text = stream
    .flatMap((record) => (record.type === "text-chunks" ? record.texts : []))
    .join("");
  add(text.slice(attemptText.length));
}

/** Resolves to true when the turn ends, and to false if the socket closes first. */
async function follow() {
  const socket = new WebSocket(`${url.replace("http", "ws")}/api/events.mux`, { headers });
  await once(socket, "open");
  socket.send(JSON.stringify({ type: "subscribe", sessionId, afterSeq }));
  socket.on("close", () => socket.emit("message", "null"));
  for await (const [message] of on(socket, "message")) {
    const received = JSON.parse(message);
    if (!received) break;
    const { event, frame, activeAttempt, waiting } = received;
    if (activeAttempt) catchUp(activeAttempt.stream);
    if (frame?.chunk?.type === "text-delta") add(frame.chunk.text);
    for (const { callId, needs } of waiting?.calls ?? []) {
      const content = [{ type: "text", text: new Date().toISOString() }];
      if (needs === "result") await call("session.toolResult", { sessionId, callId, content });
    }
    afterSeq = event?.seq ?? afterSeq;
    if (event?.data.stream) {
      catchUp(event.data.stream);
      endAttempt(event.type === "assistant/message");
    }
    if (event?.type === "turn/end") {
      socket.close();
      console.log(`\n[${event.data.reason.kind}]`);
      return true;
    }
  }
  return false;
}

while (!(await follow().catch(console.error))) await setTimeout(200);
