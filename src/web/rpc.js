// Calls to the service's methods.

import { authorization } from "./token.js";

export class ServiceError extends Error {
  /** @param {{code: string, message: string, details?: unknown}} failure */
  constructor({ code, message, details }) {
    super(
      code === "unauthorized" ? "Open the URL that dsh serve printed to sign in again." : message,
    );
    this.code = code;
    this.details = details;
  }
}

/** `crypto.randomUUID` exists only on secure origins, and this page may be served from another. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/**
 * @param {string} path
 * @param {BodyInit} body
 * @param {string} [rpcId] what the response must echo
 * @returns {Promise<unknown>}
 */
export async function post(path, body, rpcId) {
  const reply = await fetch(`api/${path}`, { method: "POST", headers: authorization(), body })
    .then((response) => response.json())
    .catch(() => {
      throw new ServiceError({ code: "unreachable", message: "The server cannot be reached." });
    });
  // A call that is refused before it is read has no id to echo.
  if (reply.rpcId !== rpcId && (reply.result.ok || reply.rpcId !== undefined)) {
    throw new ServiceError({ code: "mismatch", message: "The server answered a different call." });
  }
  if (!reply.result.ok) throw new ServiceError(reply.result.error);
  return reply.result.value;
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
  });
  if (!response.ok) throw new Error(`image ${id} was refused with status ${response.status}`);
  return response.blob();
}
