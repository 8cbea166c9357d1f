// The assistant's page. After fetching a token, it talks only to dsh.

import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, lastAssistantMessageIsCompleteWithToolCalls } from "ai";
import { useState } from "react";
import { createRoot } from "react-dom/client";

const query = new URLSearchParams(location.search);
const user = query.get("user") ?? "customer-1";
const id = query.get("chat") ?? crypto.randomUUID();
const link = (/** @type {Record<string, string>} */ to) =>
  `?${new URLSearchParams({ user, ...to })}`;
history.replaceState(null, "", link({ chat: id }));

const signIn = async () => (await fetch(`/token${link({})}`)).json();
let login = await signIn();
const api = `${login.dsh}/api/ai-sdk/chat`;

/**
 * Adds the user's token, and gets a new one when that has expired.
 * @param {RequestInfo | URL} url
 * @param {RequestInit} [request]
 */
async function fetchAsUser(url, request) {
  const send = () =>
    fetch(url, { ...request, headers: { authorization: `Bearer ${login.token}` } });
  let response = await send();
  if (response.status === 401) {
    login = await signIn();
    response = await send();
  }
  if (response.ok || response.status === 404) return response;
  throw new Error((await response.json()).result.error.message);
}

/** @type {(method: string, payload: object) => Promise<any>} */
async function call(method, payload) {
  const request = { method: "POST", body: JSON.stringify({ payload }) };
  return (await (await fetchAsUser(`${login.dsh}/api/${method}`, request)).json()).result.value;
}

const stored = await fetchAsUser(`${api}/${encodeURIComponent(id)}/messages`);
const earlier = stored.ok ? await stored.json() : [];
/** @type {{sessionId: string, title?: string}[]} */
const chats = (await call("session.list", {})).items;
const transport = new DefaultChatTransport({ api, fetch: fetchAsUser });

/** @param {{part: import("ai").UIMessage["parts"][number]}} props */
function Part({ part }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "reasoning") return <i>{part.text}</i>;
  if (part.type === "file") return <a href={part.url}>{part.filename}</a>;
  return "toolCallId" in part ? <code>{`${part.type}: ${part.state} `}</code> : null;
}

function Assistant() {
  const [text, setText] = useState("");
  const [messageId, setEdited] = useState(/** @type {string | undefined} */ (undefined));
  const chat = useChat({
    id,
    transport,
    messages: earlier,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithToolCalls,
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      const output = Intl.DateTimeFormat().resolvedOptions().timeZone;
      if (toolName === "timeZone") chat.addToolOutput({ tool: toolName, toolCallId, output });
    },
  });
  const send = (/** @type {FormData} */ form) => {
    const files = new DataTransfer();
    for (const file of form.getAll("file"))
      if (file instanceof File && file.name) files.items.add(file);
    chat.sendMessage({ text, files: files.files, messageId });
    setText("");
    setEdited(undefined);
  };
  return (
    <>
      <nav>
        <b>{user}</b> <a href="?user=customer-1">Be customer 1</a>{" "}
        <a href="?user=customer-2">Be customer 2</a> <a href={link({})}>New chat</a>
        {chats.map(({ sessionId, title }) => (
          <li key={sessionId}>
            <a href={link({ chat: sessionId })}>{title ?? "Untitled"}</a>
          </li>
        ))}
      </nav>
      {chat.messages.map(({ id, role, parts }) => (
        <article key={id} className={role}>
          {parts.map((part, at) => (
            <Part key={at} part={part} />
          ))}
          {role === "user" ? (
            <button onClick={() => setEdited(id)}>Edit</button>
          ) : (
            <button onClick={() => chat.regenerate({ messageId: id })}>Regenerate</button>
          )}
        </article>
      ))}
      {chat.error && (
        <p role="alert">
          {chat.error.message} <button onClick={() => chat.regenerate()}>Try again</button>
        </p>
      )}
      <form action={send} data-status={chat.status}>
        <input
          aria-label="Message"
          value={text}
          onChange={(event) => setText(event.target.value)}
        />
        <input type="file" name="file" multiple />
        <button>{messageId ? "Replace" : "Send"}</button>
        {/* Closing the stream, as `chat.stop` does, would leave the answer running. */}
        <button type="button" onClick={() => call("session.cancel", { sessionId: id })}>
          Stop
        </button>
      </form>
    </>
  );
}

createRoot(/** @type {Element} */ (document.querySelector("#app"))).render(<Assistant />);
