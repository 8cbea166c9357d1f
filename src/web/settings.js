// The choice of model, and a session's other settings.

import { confirmed, find, h, reporting } from "./dom.js";
import { call } from "./rpc.js";

const select = find("select", "model");
const dialog = find("dialog", "settings");
const NUMBERS = ["temperature", "maxTokens"];

export class SettingsPanel {
  /**
   * The open session's, or else those that a new session will start with.
   * @type {Settings}
   */
  values = {};
  /** @type {string | undefined} */
  #sessionId;
  /** @type {Values["provider.list"]} */
  #offered = { defaultProvider: "", providers: [] };

  constructor() {
    select.onchange = reporting(() => this.#change(JSON.parse(select.value)));
    find("button", "open-settings").onclick = reporting(() => this.#edit());
  }

  async loadProviders() {
    this.#offered = await call("provider.list", {});
    this.#paint();
  }

  /**
   * @param {string | undefined} sessionId
   * @param {Settings} values
   */
  show(sessionId, values) {
    [this.#sessionId, this.values] = [sessionId, values];
    this.#paint();
  }

  #ready() {
    return this.#offered.providers.filter(({ ready }) => ready);
  }

  #paint() {
    const provider = this.values.provider ?? this.#offered.defaultProvider;
    const model =
      this.values.model ?? this.#ready().find(({ name }) => name === provider)?.models[0];
    const choices = this.#ready().flatMap(({ name, models }) =>
      models.map((model) => ({ provider: name, model })),
    );
    const options = new Map(
      [{ provider, model }, ...choices].map((choice) => [
        JSON.stringify(choice),
        `${choice.model ?? ""} · ${choice.provider}`,
      ]),
    );
    select.replaceChildren(...[...options].map(([value, label]) => h("option", { value }, label)));
  }

  /** @param {Settings} change */
  async #change(change) {
    try {
      if (this.#sessionId !== undefined)
        await call("session.configure", { sessionId: this.#sessionId, ...change });
      this.values = { ...this.values, ...change };
    } finally {
      this.#paint();
    }
  }

  async #edit() {
    const providers = this.#ready().map(({ name }) => h("option", {}, name));
    dialog
      .querySelector("select")
      ?.replaceChildren(h("option", { value: "" }, "Default"), ...providers);
    const fields = [...dialog.querySelectorAll("[name]")].map(
      (field) => /** @type {HTMLInputElement} */ (field),
    );
    const values = new Map(Object.entries(this.values));
    for (const field of fields) field.value = String(values.get(field.name) ?? "");
    if (!(await confirmed(dialog))) return;
    const entries = fields.map(({ name, value }) => [
      name,
      value === "" ? null : NUMBERS.includes(name) ? Number(value) : value,
    ]);
    await this.#change(Object.fromEntries(entries));
  }
}
