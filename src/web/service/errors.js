// Why a call failed.

const PASSING = ["unreachable", "shutting-down", "storage-unavailable", "unauthorized"];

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

/** @param {unknown} error */
export function codeOf(error) {
  return error instanceof ServiceError ? error.code : undefined;
}

/**
 * Whether the same call may work later.
 * @param {unknown} error
 */
export function mayPass(error) {
  return PASSING.includes(codeOf(error) ?? "");
}

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Error ? error.message : String(error);
}
