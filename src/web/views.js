// Which view of which session the URL names.

import { find } from "./dom.js";
import { showControls } from "./header.js";

export function place() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const id = parameters.get("session") ?? undefined;
  const isTrajectory = id !== undefined && parameters.get("view") === "trajectory";
  const seq = isTrajectory && parameters.has("seq") ? Number(parameters.get("seq")) : undefined;
  return { id, isTrajectory, seq };
}

/**
 * @param {string | undefined} id
 * @param {boolean} isTrajectory
 */
export function showView(id, isTrajectory) {
  showControls(id, isTrajectory);
  find("section", "chat").hidden = find("form", "composer").hidden = isTrajectory;
  find("section", "trajectory").hidden = !isTrajectory;
}
