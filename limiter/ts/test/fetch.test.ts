import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import { limitedFetch } from "weir-client/fetch";
import { serve } from "./serve.js";

/** Answers with the status and headers of the request. */
const mirror: typeof fetch = async (status, init) =>
  new Response(null, { status: Number(status), headers: init?.headers });

test("it shows the wait that Weir gives", async (t) => {
  const { weir, stop } = await serve("rules: [{name: once, per: [], limit: 1/hour, algorithm: sliding_log}]");
  const server = createServer(async (_, response) => {
    const decision = await weir.check({ resource: "api", headers: true });
    response.writeHead(decision.allowed ? 200 : 429, { ...decision.headers, Connection: "close" }).end();
  }).listen(0, "127.0.0.1");
  t.after(() => server.close());
  t.after(stop);
  await once(server, "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;

  const api = limitedFetch();
  assert.equal((await api.fetch(url)).status, 200);
  assert.deepEqual(api.state(), { secondsToWait: 0, refusals: 0 });
  await api.fetch(url);
  assert.equal((await api.fetch(url)).status, 429);
  const { secondsToWait, refusals } = api.state();
  assert.ok(secondsToWait > 3500 && secondsToWait <= 3600, `${secondsToWait}`);
  assert.equal(refusals, 2);
});

test("it counts down once a second, and a success ends the run of refusals", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const api = limitedFetch(mirror);
  const seen: string[] = [];
  api.subscribe((state) => seen.push(`${state.secondsToWait}s ${state.refusals}`));
  await api.fetch("429", { headers: { "Retry-After": "3" } });
  assert.equal(api.state(), api.state());
  for (let i = 0; i < 5; i++) {
    t.mock.timers.tick(1000);
  }
  await api.fetch("200");
  assert.deepEqual(seen, ["3s 1", "2s 1", "1s 1", "0s 1", "0s 0"]);
});

test("requests in flight together count once, and the longest wait holds", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const api = limitedFetch(mirror);
  const refused = ["9", "4", "2"].map((wait) => api.fetch("429", { headers: { "Retry-After": wait } }));
  await Promise.all([...refused, api.fetch("200")]);
  assert.deepEqual(api.state(), { secondsToWait: 9, refusals: 1 });
});

test("without a usable Retry-After it backs off from 1 s to 60 s", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const api = limitedFetch(mirror);
  for (const least of [1, 2, 4, 8, 16, 32, 60, 60]) {
    await api.fetch("429", { headers: { "Retry-After": "soon" } });
    const wait = api.state().secondsToWait;
    assert.ok(wait >= least && wait <= Math.min(60, Math.ceil(least * 1.5)), `${wait} s, from ${least} s`);
    t.mock.timers.tick(wait * 1000);
    assert.equal(api.state().secondsToWait, 0);
  }
});

test("a date is measured by the server's clock, and a 503 is no refusal", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const api = limitedFetch(mirror);
  const headers = { Date: "Mon, 04 Jan 2027 00:00:00 GMT", "Retry-After": "Mon, 04 Jan 2027 00:00:42 GMT" };
  await api.fetch("503", { headers });
  assert.deepEqual(api.state(), { secondsToWait: 42, refusals: 0 });
});
