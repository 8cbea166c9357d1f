// How the models are doing, by model and by day. Every bar leads to the attempts behind it.

import { explain } from "../service/errors.js";
import { ask } from "../state/asked.js";
import { connection } from "../state/connection.js";
import { place } from "../state/place.js";
import { find, h, linkTo, remark, tabs } from "./dom.js";
import { draw } from "./draw.js";
import { DAY_MS, MEASURES, measureNamed, startOf } from "./measures.js";
import { amount } from "./words.js";

/** @typedef {Schemas["GroupFigures"]} Group */

const PERIODS = [
  ["7", "7 days"],
  ["30", "30 days"],
  ["90", "90 days"],
  ["all", "All time"],
];
const [MOST_MODELS, MOST_DAYS] = [20, 90];
/** Stands in a URL for the attempts whose log names no model. */
export const NO_MODEL = "(unknown)";

export function drawOverview() {
  const [days, [key, measure]] = [place.text("days") ?? "30", measureNamed(place.text("measure"))];
  const updatedAfter = startOf(days);
  const models = ask("attempt.stats", { by: ["model"], updatedAfter }, connection.news);
  const daily = ask("attempt.stats", { by: ["model", "day"], updatedAfter }, connection.news);
  const error = models.error ?? daily.error;
  const here = { view: "overview", days, measure: key };
  draw(find("div", "periods"), [days, key], () => [
    tabs(
      "Period",
      PERIODS.map(([value, name]) => [name, { ...here, days: value }, value === days]),
    ),
  ]);
  draw(find("div", "charts"), [models.value, daily.value, error, key], () => {
    if (!models.value || !daily.value)
      return [error ? remark(explain(error), true) : remark("Counting…")];
    const groups = models.value.items.toSorted((a, b) => b.attempts - a.attempts);
    if (groups.length === 0) return [remark("No model was asked in this period.")];
    const shown = groups.slice(0, MOST_MODELS);
    const { damagedSessions } = models.value;
    return [
      h("h2", "", "By model"),
      h("div", "wide", byModel(shown, days)),
      remark("First token and speed are medians. A stall is a wait of half a second or more."),
      groups.length > MOST_MODELS &&
        remark(`These are the ${MOST_MODELS} most used of ${groups.length}.`),
      damagedSessions > 0 && remark(`Damaged sessions left out: ${damagedSessions}.`, true),
      h("h2", "", `${measure.name} by day (UTC)`),
      tabs(
        "Measure",
        [...MEASURES].map(([other, { name }]) => [
          name,
          { ...here, measure: other },
          other === key,
        ]),
      ),
      ...byDay(shown, daily.value.items, key),
    ];
  });
}

/** @param {"width" | "height"} side @param {number} value @param {number} most */
function fill(side, value, most) {
  const element = h("span", "fill");
  element.style[side] = value > 0 ? `max(2px, ${(100 * value) / most}%)` : "0";
  return element;
}

/** @param {Group[]} groups @param {string} days */
function byModel(groups, days) {
  const names = ["Model", "Attempts", ...[...MEASURES.values()].map(({ name }) => name)];
  const rows = groups.map((group) => {
    const model = group.model ?? NO_MODEL;
    const cells = [...MEASURES].map(([measure, { of, format, name }]) => {
      const most = Math.max(...groups.map((it) => of(it) ?? 0));
      const bar = linkTo(
        { view: "attempts", model, days, measure },
        `meter ${measure}`,
        format(of(group)),
        fill("width", of(group) ?? 0, most),
      );
      bar.ariaLabel = `${model}, ${name}: ${format(of(group))}`;
      return h("td", "", bar);
    });
    return h(
      "tr",
      "",
      h("th", { scope: "row" }, model),
      h("td", "", amount(group.attempts)),
      ...cells,
    );
  });
  const head = h("tr", "", ...names.map((name) => h("th", { scope: "col" }, name)));
  return h("table", "figures", h("thead", "", head), h("tbody", "", ...rows));
}

/**
 * The days from the first to the last. If those are too many, only the latest on which anything happened.
 * @param {Group[]} groups
 */
function daysOf(groups) {
  const used = [...new Set(groups.map(({ day }) => day ?? ""))].sort();
  const first = Date.parse(used[0]);
  const length = (Date.parse(used[used.length - 1]) - first) / DAY_MS + 1;
  if (!(length <= MOST_DAYS)) return used.slice(-MOST_DAYS);
  return Array.from({ length }, (_, at) =>
    new Date(first + at * DAY_MS).toISOString().slice(0, 10),
  );
}

/**
 * A chart for each model, all on one scale.
 * @param {Group[]} models
 * @param {Group[]} groups
 * @param {string} key
 */
function byDay(models, groups, key) {
  const [[, { of, format }], days] = [measureNamed(key), daysOf(groups)];
  const charted = groups.filter(
    ({ day = "", model }) => days.includes(day) && models.some((it) => it.model === model),
  );
  const most = Math.max(0, ...charted.map((group) => of(group) ?? 0));
  return models.map(({ model = NO_MODEL }) => {
    const own = new Map(
      charted.filter((it) => (it.model ?? NO_MODEL) === model).map((it) => [it.day, it]),
    );
    const columns = days.map((day) => {
      const group = own.get(day);
      if (!group) return h("span", "");
      const label = `${model}, ${day}: ${format(of(group))}`;
      const column = linkTo(
        { view: "attempts", model, day, measure: key },
        "",
        fill("height", of(group) ?? 0, most),
      );
      return Object.assign(column, { title: label, ariaLabel: label });
    });
    return h(
      "figure",
      `days ${key}`,
      h(
        "figcaption",
        "row spread",
        h("b", "clipped", model),
        h("span", "remark", `scale 0 to ${format(most)}`),
      ),
      h("div", "plot", ...columns),
      h(
        "div",
        "row spread remark",
        h("span", "", days[0]),
        days.length > 1 && h("span", "", days.at(-1)),
      ),
    );
  });
}
