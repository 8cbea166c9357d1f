// The keys that work wherever the focus is.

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
    const [stop, isCovered] = [
      find("button", "stop"),
      getComputedStyle(find("nav", "sidebar")).position === "fixed",
    ];
    if (isCovered && document.body.classList.contains("listing")) {
      setListing(false);
      find("button", "menu").focus();
    } else if (!stop.hidden) stop.click();
  });
}
