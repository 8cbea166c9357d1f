// Calls to the service's methods.

import { ServiceError } from "./errors.js";
import { authorization } from "./token.js";

export const isReadOnly = false;

let underWay = new AbortController();

/** A call on a connection that has died in silence would never end. */
export function abandonCalls() {
  underWay.abort();
  underWay = new AbortController();
}

/** @returns {never} */
function unreachable() {
  throw new ServiceError({ code: "unreachable", message: "The server cannot be reached." });
}

/** `crypto.randomUUID` exists only on secure origins, and this page may be served from another. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/**
 * @param {any} reply
 * @param {string} [rpcId] what it must echo
 * @returns {unknown}
 */
function valueOf(reply, rpcId) {
  // A proxy may answer in place of the service.
  if (!reply?.result) unreachable();
  // A call that is refused before it is read has no id to echo.
  if (reply.rpcId !== rpcId && (reply.result.ok || reply.rpcId !== undefined)) {
    throw new ServiceError({ code: "mismatch", message: "The server answered a different call." });
  }
  if (!reply.result.ok) throw new ServiceError(reply.result.error);
  return reply.result.value;
}

/**
 * @param {string} path
 * @param {string} body
 * @param {string} [rpcId]
 */
async function post(path, body, rpcId) {
  const request = { method: "POST", headers: authorization(), body, signal: underWay.signal };
  const reply = fetch(`api/${path}`, request).then((response) => response.json());
  return valueOf(await reply.catch(unreachable), rpcId);
}

/**
 * `fetch` cannot tell how much it has sent.
 * @param {string} path
 * @param {File} file
 * @param {(bytes: number) => void} onProgress
 */
export async function upload(path, file, onProgress) {
  const request = new XMLHttpRequest();
  request.open("POST", `api/${path}`);
  request.setRequestHeader("authorization", authorization().authorization);
  request.responseType = "json";
  request.upload.onprogress = ({ loaded }) => onProgress(loaded);
  await new Promise((onloadend) => Object.assign(request, { onloadend }).send(file));
  return valueOf(request.response);
}

/**
 * @template {keyof Values} Method
 * @param {Method} method
 * @param {Payloads[Method]} payload
 */
export async function call(method, payload, rpcId = newId()) {
  const body = JSON.stringify({ type: "client-request", rpcId, method, payload });
  return /** @type {Values[Method]} */ (await post(method, body, rpcId));
}

/**
 * A URL that gives a file for a moment, with no token in it.
 * @param {string} route
 * @param {Record<string, string>} parameters
 */
export async function fileUrl(route, parameters) {
  const url = `/api/${route}?${new URLSearchParams(parameters)}`;
  const reply = await post(`ticket?${new URLSearchParams({ url })}`, "");
  const { ticket } = /** @type {{ticket: string}} */ (reply);
  return `api/${route}?ticket=${ticket}`;
}

/** @param {string} id */
export async function attachment(id) {
  const response = await fetch(`api/attachment?${new URLSearchParams({ id })}`, {
    headers: authorization(),
  }).catch(unreachable);
  if (!response.ok) throw new Error(`An attachment cannot be read (status ${response.status}).`);
  return response.blob();
}
