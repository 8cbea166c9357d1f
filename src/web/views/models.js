// The models that can be chosen.

import { ask } from "../state/asked.js";
import { h } from "./dom.js";

/** @typedef {{provider: string, model: string | undefined}} Route */

export function offered() {
  const { defaultProvider = "", providers = [] } = ask("provider.list", {}).value ?? {};
  const ready = providers.filter((provider) => provider.ready);
  const routes = ready.flatMap(({ name, models }) =>
    models.map((model) => ({ provider: name, model })),
  );
  return { defaultProvider, providers: ready, routes };
}

/**
 * Each value is its route, in JSON.
 * @param {Route[]} routes
 */
export function routeOptions(routes) {
  const labels = new Map(
    routes.map((route) => [JSON.stringify(route), `${route.model ?? ""} · ${route.provider}`]),
  );
  return [...labels].map(([value, label]) => h("option", { value }, label));
}
