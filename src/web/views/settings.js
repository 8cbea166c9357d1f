// The choice of model, and a session's other settings.

import { attempt } from "../state/actions.js";
import { changed } from "../state/changes.js";
import { choose, settingsOf } from "../state/choices.js";
import { onSubmit, open } from "./dialogs.js";
import { find, h } from "./dom.js";
import { draw } from "./draw.js";
import { offered, routeOptions } from "./models.js";

const NUMBERS = ["temperature", "maxTokens"];

const select = find("select", "model");
const opener = find("button", "open-settings");
const dialog = find("dialog", "settings");
const [provider, model] = [find("select", "provider"), find("input", "model-name")];
const fields = [...dialog.querySelectorAll("[name]")].map(
  (it) => /** @type {HTMLInputElement} */ (it),
);

/**
 * The fields that the user has changed. The others follow the service, and are not sent.
 * @type {Set<string>}
 */
const touched = new Set();
let refusals = 0;

dialog.addEventListener("input", ({ target }) => {
  touched.add(/** @type {HTMLInputElement} */ (target).name);
  // A model's name means nothing to another provider, so the two go together.
  if (target === provider) model.value = "";
  if (target === provider || target === model) touched.add("provider").add("model");
});
dialog.addEventListener("close", () => {
  touched.clear();
  changed();
});
opener.onclick = () => open(dialog);

function change() {
  const entries = fields
    .filter(({ name }) => touched.has(name))
    .map(({ name, value }) => [
      name,
      value === "" ? null : NUMBERS.includes(name) ? Number(value) : value,
    ]);
  return Object.fromEntries(entries);
}

/** @param {import("../state/session.js").Session | undefined} session */
export function drawSettings(session) {
  const [settings, { defaultProvider, providers, routes }] = [settingsOf(session), offered()];
  select.disabled = opener.disabled = settings === undefined;
  const name = settings?.provider ?? defaultProvider;
  const route = {
    provider: name,
    model: settings?.model ?? routes.find((it) => it.provider === name)?.model,
  };
  draw(select, [JSON.stringify([settings && route, routes]), session, refusals], () =>
    settings ? routeOptions([route, ...routes]) : [],
  );
  select.onchange = () =>
    attempt(() =>
      choose(session, JSON.parse(select.value)).catch((error) => {
        refusals += 1;
        throw error;
      }),
    );
  onSubmit(dialog, () => touched.size > 0 && choose(session, change()));
  if (!touched.has("provider")) {
    const names = [
      ...new Set([...providers.map((it) => it.name), settings?.provider ?? []].flat()),
    ];
    draw(provider, names, () => [
      h("option", { value: "" }, "Default"),
      ...names.map((it) => h("option", {}, it)),
    ]);
  }
  const values = new Map(Object.entries(settings ?? {}));
  for (const field of fields) {
    const value = String(values.get(field.name) ?? "");
    if (!touched.has(field.name) && field.value !== value) field.value = value;
  }
}
