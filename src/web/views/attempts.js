// The attempts behind one bar of the overview, the worst first.

import { explain } from "../service/errors.js";
import { call } from "../service/rpc.js";
import { Asked } from "../state/asked.js";
import { inUse } from "../state/changes.js";
import { connection } from "../state/connection.js";
import { link, place } from "../state/place.js";
import { find, h, linkTo, remark } from "./dom.js";
import { draw } from "./draw.js";
import { DAY_MS, measureNamed, startOf, tokensOf } from "./measures.js";
import { NO_MODEL } from "./overview.js";
import { amount, duration, moment, several } from "./words.js";

/** @typedef {Schemas["AttemptRow"]} Row */

const MOST_ROWS = 200;

/** @type {[string, (row: Row) => string][]} */
const COLUMNS = [
  ["Outcome", (row) => row.failure ?? (row.purpose === "summary" ? "summary" : row.outcome)],
  ["First token", (row) => duration(row.firstTokenMs)],
  ["Tokens a second", (row) => amount(row.tokensPerSecond)],
  ["Stalls", (row) => amount(row.stalls)],
  ["Longest wait", (row) => duration(row.longestGapMs)],
  ["Tokens", (row) => amount(tokensOf(row))],
];

/**
 * @param {Payloads["attempt.list"]} filter
 * @param {string | undefined} model
 * @param {import("./measures.js").Measure["rank"]} rank
 */
async function worst(filter, model, rank) {
  let [rows, count, cursor] = [
    /** @type {Row[]} */ ([]),
    0,
    /** @type {string | undefined} */ (undefined),
  ];
  do {
    const page = await call("attempt.list", {
      ...filter,
      model: model === NO_MODEL ? undefined : model,
      cursor,
      limit: 1000,
    });
    const ranked = page.items.filter(
      (row) => typeof rank(row) === "number" && !(model === NO_MODEL && row.model),
    );
    rows = [...rows, ...ranked]
      .sort((a, b) => Number(rank(b)) - Number(rank(a)))
      .slice(0, MOST_ROWS);
    [count, cursor] = [count + ranked.length, page.nextCursor];
  } while (cursor);
  return { rows, count };
}

export function drawAttempts() {
  const [model, day, days] = ["model", "day", "days"].map(place.text);
  const [key, { rank, order }] = measureNamed(place.text("measure"));
  const dayStart = Date.parse(day ?? "");
  const filter = Number.isNaN(dayStart)
    ? { updatedAfter: startOf(days) }
    : { updatedAfter: dayStart, updatedBefore: dayStart + DAY_MS };
  const asked = inUse(
    link({ model, day, days, key }),
    () => new Asked(() => worst(filter, model, rank)),
  );
  const { value, error } = asked.follow(connection.news);
  draw(find("section", "attempts"), [asked, value, error], () => {
    const period = day ?? (startOf(days) === undefined ? "all time" : `the last ${days} days`);
    const heading = h("h2", "", `${model ?? "All models"}, ${period}`);
    if (!value) return [heading, error ? remark(explain(error), true) : remark("Looking…")];
    const limit = value.count > MOST_ROWS ? ` The first ${MOST_ROWS} are shown.` : "";
    return [
      heading,
      remark(`${several(value.count, "attempt")}: ${order}.${limit}`),
      value.count > 0 && h("div", "wide", table(value.rows)),
    ];
  });
}

/** @param {Row[]} rows */
function table(rows) {
  const head = h(
    "tr",
    "",
    ...["When", ...COLUMNS.map(([name]) => name)].map((name) => h("th", { scope: "col" }, name)),
  );
  const lines = rows.map((row) => {
    const when = linkTo(
      { session: row.sessionId, view: "trajectory", seq: row.seq },
      "",
      `${moment(row.startedAt ?? NaN)} #${row.seq}`,
    );
    return h(
      "tr",
      "",
      h("th", { scope: "row" }, when),
      ...COLUMNS.map(([, cell]) => h("td", "", cell(row))),
    );
  });
  return h("table", "figures", h("thead", "", head), h("tbody", "", ...lines));
}
