import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { serve } from "./serve.js";

const root = fileURLToPath(new URL("..", import.meta.url));

const application = (url: string) => `
import { connect } from "@nats-io/transport-node";
import { type Decision, Weir } from "weir-client";
import { limitedFetch } from "weir-client/fetch";
import { fromToken } from "weir-client/mcp";

const nc = await connect({ servers: "${url}" });
const identity = fromToken({ token: "secret", clientId: "app", scopes: [] });
const decision: Decision = await new Weir(nc, { timeoutMs: 60_000 }).check({ ...identity, resource: "api" });
console.log(decision.rule, decision.remaining, limitedFetch().state().refusals);
await nc.close();
`;

test("the packed package compiles and runs outside the checkout", async (t) => {
  const { url, stop } = await serve("extends: simple");
  t.after(stop);
  const dir = mkdtempSync(join(tmpdir(), "weir-pack-"));
  t.after(() => rmSync(dir, { recursive: true }));
  const run = (program: string, ...args: string[]) => execFileSync(program, args, { cwd: dir, encoding: "utf8" });

  writeFileSync(join(dir, "package.json"), '{"type": "module"}');
  writeFileSync(join(dir, "app.ts"), application(url));
  // Building again would remove dist from under the other tests.
  const tarball = run("npm", "pack", "--silent", "--ignore-scripts", root).trim();
  const nats = join(root, "node_modules/@nats-io/transport-node");
  run("npm", "install", "--offline", "--no-audit", "--ignore-scripts", `./${tarball}`, nats);
  run(join(root, "node_modules/.bin/tsc"), "--strict", "--module", "nodenext", "--target", "es2022", "app.ts");
  assert.equal(run(process.execPath, "app.js"), "per-minute 59 0\n");
});
