// An attempt's request as it was sent, and what changed since the one before.

import { difference } from "../log/difference.js";
import { positionOf } from "../log/events.js";
import { explain } from "../service/errors.js";
import { ask } from "../state/asked.js";
import { folded, h, remark } from "./dom.js";
import { draw } from "./draw.js";
import { copyButton } from "./markdown.js";

const MOST_CHANGES = 200;
/** An image makes a string of megabytes, which a browser is slow to lay out. */
const LONGEST_STRING = 20_000;

/**
 * @param {HTMLElement} container
 * @param {import("../state/session.js").Session} session
 * @param {AttemptStats} attempt
 */
export function drawRequest(container, { id: sessionId, attempts }, { seq }) {
  const earlier = attempts
    .slice(0, positionOf(attempts, seq))
    .findLast((it) => it.startedAt !== undefined);
  const { value: sent, error } = ask("session.request", { sessionId, seq });
  const before = earlier && ask("session.request", { sessionId, seq: earlier.seq });
  draw(container, [sent, error, before?.value, before?.error], () => {
    if (!sent) return [remark(error ? explain(error) : "", true)];
    const { protocol, url, requestId, answeredBy, rebuilt, body } = sent;
    const facts = [
      url,
      protocol,
      requestId && `request ${requestId}`,
      answeredBy && `answered by ${answeredBy}`,
    ];
    const copy = () => h("div", "row", copyButton(JSON.stringify(body)));
    return [
      h(
        "div",
        { className: "request", tabIndex: 0, role: "group", ariaLabel: "Request" },
        remark(facts.filter(Boolean).join(" · ")),
        rebuilt &&
          remark(
            "Rebuilt from the log: the request itself was not kept, and may have differed.",
            true,
          ),
        earlier && h("h3", "", `Changed since the request of #${earlier.seq}`),
        ...(before?.value ? changes(before.value.body, body) : []),
        Boolean(before?.error) && remark(explain(before?.error), true),
        folded("", ["The whole request"], () => [copy(), shown("pre", body)], !earlier),
      ),
    ];
  });
}

/** @param {"pre" | "ins" | "del"} tag @param {unknown} value */
function shown(tag, value) {
  /** @param {string} _name @param {unknown} member */
  const shorten = (_name, member) =>
    typeof member === "string" && member.length > LONGEST_STRING && !/\s/.test(member)
      ? `${member.slice(0, 100)}… (${member.length} characters)`
      : member;
  return h(tag, "", JSON.stringify(value, shorten, 2));
}

/** @param {unknown} earlier @param {unknown} later */
function changes(earlier, later) {
  const all = difference(earlier, later);
  if (all.length === 0) return [remark("Nothing: it is the same request.")];
  const listed = all
    .slice(0, MOST_CHANGES)
    .map(({ path, before, after }) =>
      h(
        "div",
        "change",
        h("code", "", path),
        before !== undefined && shown("del", before),
        after !== undefined && shown("ins", after),
      ),
    );
  return all.length > MOST_CHANGES
    ? [...listed, remark(`And ${all.length - MOST_CHANGES} more.`)]
    : listed;
}
