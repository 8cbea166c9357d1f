// A support assistant's whole server: it says who the user is, and runs one tool. dsh does the rest.

import { createServer } from "node:http";
import { fileURLToPath } from "node:url";
import { buildSync } from "esbuild";
import WebSocket from "ws";

const { DSH_URL = "http://127.0.0.1:3090", DSH_TOKEN, PORT = "3000" } = process.env;
const headers = { authorization: `Bearer ${DSH_TOKEN}` };
const ORDERS = new Map([
  ["customer-1", [{ item: "kettle", status: "shipped" }]],
  ["customer-2", [{ item: "lamp", status: "being packed" }]],
]);
const settings = {
  system: "You help the customers of a small shop. Be brief.",
  tools: [
    { name: "orders", description: "Lists this customer's orders." },
    { name: "timeZone", description: "Gives this customer's time zone." },
  ],
};

/** @type {(method: string, payload: object) => Promise<any>} */
async function call(method, payload) {
  const request = { method: "POST", headers, body: JSON.stringify({ payload }) };
  const { result } = await (await fetch(`${DSH_URL}/api/${method}`, request)).json();
  if (!result.ok) throw new Error(result.error.message);
  return result.value;
}

/** dsh names the user whose call is waiting, so the model cannot ask for another's orders. */
function answerCalls() {
  const socket = new WebSocket(`${DSH_URL}/api/events.host`, { headers });
  socket.on("error", console.error).on("close", () => setTimeout(answerCalls, 500));
  socket.on("message", (frame) => {
    const { sessionId, user, calls = [] } = JSON.parse(String(frame));
    const content = [{ type: "text", text: JSON.stringify(ORDERS.get(user) ?? []) }];
    for (const { callId, name } of calls)
      if (name === "orders")
        call("session.toolResult", { sessionId, callId, content }).catch(console.error);
  });
}
answerCalls();

const entryPoints = [fileURLToPath(new URL("page.jsx", import.meta.url))];
const built = buildSync({
  entryPoints,
  bundle: true,
  format: "esm",
  jsx: "automatic",
  write: false,
});
const PAGE = `<!doctype html><meta charset="utf-8"><title>Support</title>
<div id="app"></div><script type="module" src="/page.js"></script>`;

/** @type {(url: URL) => Promise<[type: string, body: string]>} */
async function respond({ pathname, searchParams }) {
  if (pathname === "/page.js") return ["text/javascript", built.outputFiles[0].text];
  if (pathname !== "/token") return ["text/html", PAGE];
  // Your own sign-in goes here. This example believes the URL.
  const user = searchParams.get("user");
  const { token } = await call("token.create", { user, settings, tools: ["timeZone"] });
  return ["application/json", JSON.stringify({ dsh: DSH_URL, token })];
}

createServer((request, response) =>
  respond(new URL(request.url ?? "/", "http://app")).then(
    ([type, body]) => response.setHeader("content-type", type).end(body),
    (error) => response.writeHead(502, { "content-type": "text/plain" }).end(String(error)),
  ),
).listen(Number(PORT), "127.0.0.1", () => console.log(`Open http://127.0.0.1:${PORT}`));
