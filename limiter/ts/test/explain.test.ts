import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { test } from "node:test";
import { explain } from "../dist/mcp-explain.js";

test("each refusal reads as it does in Go", async () => {
  const examples = new URL("../../internal/mcpcall/testdata/refusals.json", import.meta.url);
  const cases = JSON.parse(await readFile(examples, "utf8"));
  assert.ok(cases.length > 0);
  for (const { check, decision, text } of cases) {
    assert.equal(explain(check, decision), text);
  }
});
