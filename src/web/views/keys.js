// The keys that work wherever the focus is.

import { place } from "../state/place.js";
import { isComposing } from "./composer.js";
import { find } from "./dom.js";
import { setListing, startSearch } from "./sidebar.js";

export function listenToKeys() {
  addEventListener("keydown", (event) => {
    // In a dialog or a menu, Esc closes that.
    if (isComposing(event) || event.repeat || document.querySelector("dialog[open], :popover-open"))
      return;
    if (event.key === "k" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      startSearch("text");
    }
    if (event.key !== "Escape") return;
    const sidebar = find("nav", "sidebar");
    const stop = find("button", place.view === "compare" ? "stop-reruns" : "stop");
    if (getComputedStyle(sidebar).position === "fixed" && document.body.matches(".listing")) {
      setListing(false);
      find("button", "menu").focus();
    } else if (event.target !== find("input", "query") && !stop.hidden && stop.title === "Esc") {
      stop.click();
    }
  });
}
