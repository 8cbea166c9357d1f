// DSH_CASES holds generated streams, with what the Rust code makes of each.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Fold, expand } from "../../src/web/log/fold.js";

test("expanding and folding give what the service gives", () => {
  const cases = JSON.parse(readFileSync(process.env.DSH_CASES, "utf8"));
  assert.ok(cases.length >= 1000);
  for (const { stream, chunks, blocks } of cases) {
    assert.deepEqual(JSON.parse(JSON.stringify(expand(stream))), chunks);
    assert.deepEqual(new Fold(stream).blocks(), blocks);
  }
});
