// Logs for the page to import.

/** A v0 log in which each turn has a failed attempt, and then an answer with a stall in it. */
export function oldLog(turns) {
  const lines = [{ type: "session", version: 0, id: "old", createdAt: 0, delegationDepth: 0 }];
  let seq = 0;
  for (let turn = 1; turn <= turns; turn++) {
    const [at, time] = [{ turn, step: 1 }, 10_000 * turn];
    const add = (type, data, ms = 0) => lines.push({ type, seq: seq++, time: time + ms, data });
    const message = (role, text, kind = role) => ({
      role,
      content: [{ type: "text", text }],
      source: { kind },
    });
    add("turn/start", { turn });
    add("step/start", at);
    add("user/message", message("user", `Question ${turn}`));
    add("user/message", message("user", "Injected.", "plugin"));
    add("assistant/chunk", {
      ...at,
      chunk: {
        type: "finish",
        reason: { kind: "error", failure: { code: "SERVER", message: "busy" } },
      },
    });
    lines.push({
      type: "text-chunks",
      seq0: seq,
      time0: time + 100,
      data: { ...at, index: 0, dt: [20, 900], texts: ["你", "好", " there"] },
    });
    seq += 3;
    add("assistant/message", { ...at, message: message("assistant", "你好 there", "model") }, 1100);
    add("step/end", at, 1100);
    add("turn/end", { turn, reason: { kind: "completed" } }, 1100);
  }
  return lines.map((line) => `${JSON.stringify(line)}\n`).join("");
}

/** A v4 log of so many turns, each of one step. The answers differ in height. */
export function longLog(turns) {
  const lines = [
    { type: "session", version: 4, id: "long", createdAt: 0, delegationDepth: 0, isSeeded: false },
  ];
  for (let turn = 1; turn <= turns; turn++) {
    const [at, time] = [{ turn, step: 1 }, 10_000 * turn];
    const add = (type, data, ms = 0, more = {}) =>
      lines.push({ type, seq: lines.length - 1, time: time + ms, data, ...more });
    const message = (role, text, source) => ({
      id: `${role}${turn}`,
      role,
      content: [{ type: "text", text }],
      source,
    });
    const texts = [`Answer ${turn}.`, "\n\nMore.".repeat(turn % 7)];
    const stream = [{ type: "text-chunks", time0: time + 100, index: 0, dt: [20], texts }];
    const answer = message("assistant", texts.join(""), {
      kind: "model",
      provider: "mock",
      model: "small",
    });
    add("turn/start", { turn });
    add("step/start", at);
    add("user/message", message("user", `Question ${turn}.`, { kind: "user" }), 0, {
      surfaceOp: "append",
    });
    add("assistant/message", { ...at, message: answer, stream }, 130, { surfaceOp: "append" });
    add("step/end", at, 130);
    add("turn/end", { turn, reason: { kind: "completed" } }, 130);
  }
  return lines.map((line) => `${JSON.stringify(line)}\n`).join("");
}
