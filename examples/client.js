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

/** The last event seen, and how much of the current attempt's text is on the screen. */
let [afterSeq, printed] = [-1, 0];

/**
 * Prints what is new in a snapshot, or in an attempt's final event.
 * @param {{type: string, texts: string[]}[]} stream
 */
function catchUp(stream) {
  const text = stream
    .flatMap((record) => (record.type === "text-chunks" ? record.texts : []))
    .join("");
  process.stdout.write(text.slice(printed));
  printed = text.length;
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
    if (frame?.chunk?.type === "text-delta") {
      process.stdout.write(frame.chunk.text);
      printed += frame.chunk.text.length;
    }
    for (const { callId, needs } of waiting?.calls ?? []) {
      const content = [{ type: "text", text: new Date().toISOString() }];
      if (needs === "result") await call("session.toolResult", { sessionId, callId, content });
    }
    afterSeq = event?.seq ?? afterSeq;
    if (event?.data.stream) {
      catchUp(event.data.stream);
      printed = 0;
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
