// Draws whatever the URL names.

import { drawWith } from "./state/changes.js";
import { choices } from "./state/choices.js";
import { drafts } from "./state/drafts.js";
import { outbox } from "./state/outbox.js";
import { place } from "./state/place.js";
import { sessionOf } from "./state/session.js";
import { drawAttempts } from "./views/attempts.js";
import { drawChat } from "./views/chat.js";
import { drawCompare } from "./views/compare.js";
import { drawComposer } from "./views/composer.js";
import { showSection } from "./views/draw.js";
import { drawHeader } from "./views/header.js";
import { drawImports } from "./views/imports.js";
import { listenToKeys } from "./views/keys.js";
import { drawMenu } from "./views/menu.js";
import { drawOverview } from "./views/overview.js";
import { drawSettings } from "./views/settings.js";
import { drawSidebar } from "./views/sidebar.js";
import { drawBusyButtons, drawStatus } from "./views/status.js";
import { drawTrajectory } from "./views/trajectory.js";
import { drawWaiting } from "./views/waiting.js";

for (const shelf of [drafts, outbox, choices]) shelf.open();
listenToKeys();

drawWith(() => {
  const session = place.session === undefined ? undefined : sessionOf(place.session);
  const present = session?.isGone ? undefined : session;
  const view = session?.isGone ? "chat" : place.view;
  showSection(view);
  drawStatus(session);
  drawHeader(session);
  drawMenu(session);
  drawSidebar();
  drawImports();
  drawComposer(session);
  drawSettings(session);
  if (view === "overview") drawOverview();
  else if (view === "attempts") drawAttempts();
  else if (view === "trajectory" && present) drawTrajectory(present);
  else if (view === "compare" && present) drawCompare(present);
  else drawChat(present, () => drawWaiting(place.session, present));
  drawBusyButtons();
});
