import assert from "node:assert/strict";
import { after, test } from "node:test";
import { type Connection, Weir } from "weir-client";
import { eventually, serve } from "./serve.js";

const { nc, weir, stop } = await serve(`
rules:
  - {name: payments, match: {resource: pay}, per: [], limit: 20/second, wait: 30s}
  - {name: slow, match: {resource: slow}, per: [], limit: 1/hour, wait: 24h}
  - {name: full, match: {resource: full}, per: [], limit: 1/hour, wait: 1s}
  - {name: plain, match: {resource: plain}, per: [], limit: 1/50ms, algorithm: sliding_log}
  - {name: paid, match: {resource: paid}, limit: none}
`);
after(stop);

test("the guide's code waits and pays", async () => {
  let paid = 0;
  const pay = async () => paid++;
  const turn = await weir.wait({ resource: "pay" }, { signal: AbortSignal.timeout(60_000) });
  if (turn.allowed) {
    await pay();
  }
  assert.equal(paid, 1);
});

test("under a plain rule callers go in order, and only a first refusal counts", async () => {
  let firstRefusals = 0;
  const connection: Connection = {
    request: async (subject, payload, options) => {
      const reply = await nc.request(subject, payload, options);
      const [check, decision] = [payload, reply.data].map((bytes) => JSON.parse(Buffer.from(bytes).toString()));
      firstRefusals += Number(!decision.allowed && !check.retry);
      return reply;
    },
  };
  const observed = new Weir(connection, { timeoutMs: 60_000 });
  const order: number[] = [];
  const callers = [0, 1, 2, 3, 4, 5, 6, 7];
  await Promise.all(callers.map((i) => observed.wait({ resource: "plain" }).then((d) => d.allowed && order.push(i))));
  assert.deepEqual(order, callers);
  assert.ok(firstRefusals <= 1, `${firstRefusals} hits`);
});

test("a caller that gives up returns its turn", async () => {
  const waiting = async () => (await weir.peek({ resource: "slow", detail: true })).gates?.[0]?.waiting ?? 0;
  await weir.wait({ resource: "slow" });
  const check = { resource: "slow" };
  for (const start of [
    (signal: AbortSignal) => weir.wait(check, { signal }),
    async (signal: AbortSignal) => weir.hold(check, await weir.check(check), { signal }),
  ]) {
    const caller = new AbortController();
    const ended = assert.rejects(start(caller.signal), { name: "AbortError" });
    await eventually("it to wait", async () => (await waiting()) === 1);
    caller.abort();
    await ended;
    assert.equal(await waiting(), 0);
  }
});

test("it returns a refusal that waiting cannot help", async () => {
  assert.equal((await weir.wait({ resource: "paid" })).reason, "not_in_plan");
});

test("without Weir a backlog keeps the last pace", async () => {
  let cut = false;
  const connection: Connection = {
    request: (subject, payload, options) => nc.request(cut ? "nobody.listens" : subject, payload, options),
  };
  const alone = new Weir(connection, { timeoutMs: 60_000, onUnreachable: () => {} });
  await alone.wait({ resource: "pay" });
  cut = true;
  const start = performance.now();
  const went = await Promise.all(
    Array.from({ length: 12 }, (_, user) =>
      alone.wait({ resource: "pay", user }).then(() => performance.now() - start),
    ),
  );
  for (const [i, ms] of went.sort((a, b) => a - b).entries()) {
    assert.ok(ms >= i * 50 - 10, `call ${i} went after ${ms} ms`);
  }
});

test("held calls are bounded, and those with the most give way", async () => {
  const callers: AbortController[] = [];
  const hold = (tenant: string) => {
    const caller = new AbortController();
    callers.push(caller);
    return weir.hold({ resource: "pay", tenant }, { allowed: true, resource: "pay", delay_ms: 3_600_000 }, caller).then(
      ({ reason }) => reason,
      () => "held",
    );
  };
  const outcomes = (tenants: string[]) => {
    const ends = tenants.map(hold);
    for (const caller of callers.splice(0)) {
      caller.abort("over");
    }
    return Promise.all(ends);
  };
  const flood = await outcomes([...Array(16_002).fill("greedy"), "quiet"]);
  assert.deepEqual(flood.slice(15_999), ["held", "overloaded", "overloaded", "held"]);
  assert.deepEqual(await outcomes(["greedy"]), ["held"]);
});

test("a held call that has missed its turn takes a new one, or is refused", async () => {
  const check = { resource: "full" };
  await weir.check(check);
  const held = weir.hold(check, { allowed: true, resource: "full", delay_ms: 1, turn: "missed" });
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 300); // The process stands still.
  assert.equal((await held).reason, "limited");
});
