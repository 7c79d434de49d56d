import assert from "node:assert/strict";
import { after, test } from "node:test";
import { type Check, type Connection, Weir, WeirError } from "weir-client";
import { eventually, serve } from "./serve.js";

// A check that meets all of these has a long reply.
const wideRules = Array.from(
  { length: 70 },
  (_, i) => `  - {name: wide${i}, match: {resource: wide}, per: [user], limit: 100/day, algorithm: sliding_log}`,
);
const { nc, weir, stop } = await serve(`
version: 1
rules:
  - {name: calls, match: {resource: call}, per: [user], limit: 100/day, algorithm: sliding_log}
  - {name: tokens, per: [user], limit: 1000/day, algorithm: sliding_log, unit: tokens}
  - {name: streams, match: {resource: sse}, per: [user], limit: 1, algorithm: concurrency, ttl: 1s}
${wideRules.join("\n")}
`);
after(stop);

/** The real connection, which records its subjects and can be cut. */
function observedConnection(maxPayload = nc.info?.max_payload ?? 0) {
  const state = { sent: [] as string[], cut: false };
  const connection: Connection = {
    info: { max_payload: maxPayload },
    request: (subject, payload, options) => {
      state.sent.push(subject.replace("ratelimit.v1.", ""));
      return nc.request(state.cut ? "nobody.listens" : subject, payload, options);
    },
  };
  return Object.assign(state, { connection });
}

const longTimeout = { timeoutMs: 60_000, onUnreachable: () => {} };

test("a peek charges nothing, and a check does", async () => {
  const check = { resource: "call", user: 1 };
  assert.equal((await weir.peek(check)).remaining, 100);
  assert.equal((await weir.check(check)).remaining, 99);
  assert.equal((await weir.peek(check)).remaining, 99);
});

test("usage says what a caller has used, and never fails open", async () => {
  await weir.check({ resource: "call", user: "counted", cost: 3 });
  const [calls] = await weir.usage({ user: "counted" });
  assert.deepEqual([calls?.rule, calls?.used, calls?.remaining], ["calls", 3, 97]);
  const { connection } = Object.assign(observedConnection(), { cut: true });
  await assert.rejects(new Weir(connection, longTimeout).usage({ user: "counted" }), { code: "unavailable" });
});

test("concurrent checks share a message, and a bad one affects no other", async () => {
  const { connection, sent } = observedConnection();
  const client = new Weir(connection, longTimeout);
  const misspelt = assert.rejects(client.check({ resource: "call", tennant: "t" } as Check), {
    code: "bad_request",
    message: /tennant/,
  });
  const notANumber = assert.rejects(client.check({ resource: "call", units: { tokens: Number.NaN } }), {
    code: "bad_request",
  });
  const decisions = await Promise.all(Array.from({ length: 120 }, () => client.check({ resource: "call", user: 2 })));
  await Promise.all([misspelt, notANumber]);
  assert.deepEqual(
    decisions.map((decision) => decision.allowed),
    decisions.map((_, i) => i < 100),
  );
  assert.deepEqual(sent, ["batch"]);
});

test("concurrent settlements share a message, and a bad one affects no other", async () => {
  const { connection, sent } = observedConnection();
  const client = new Weir(connection, longTimeout);
  const checks = ["a", "b", "c"].map((id) => ({ resource: "call", user: "settler", id }));
  await Promise.all(checks.map((check) => client.check(check)));
  const unknown = client.settle({ resource: "call", user: "settler", id: "never" }, { cost: 0 });
  await Promise.all([
    assert.rejects(unknown, { code: "unknown_id" }),
    ...checks.map((check) => client.settle(check, { cost: 10 })),
  ]);
  assert.deepEqual(sent, ["batch", "settle"]);
  assert.equal((await client.peek({ resource: "call", user: "settler" })).remaining, 70);
});

test("many concurrent checks go in several messages", async () => {
  const { connection, sent } = observedConnection();
  const client = new Weir(connection, longTimeout);
  const decisions = await Promise.all(
    Array.from({ length: 300 }, () => client.check({ resource: "call", user: "many" })),
  );
  assert.equal(decisions.filter((decision) => decision.allowed).length, 100);
  assert.deepEqual(sent, ["batch", "batch", "batch"]);
});

for (const [name, maxPayload] of [
  ["its request", 2000],
  ["its reply", undefined],
] as const) {
  test(`a batch that is too large by ${name} is split, and charges each check once`, async () => {
    const { connection, sent } = observedConnection(maxPayload);
    const client = new Weir(connection, longTimeout);
    const checks = Array.from({ length: 120 }, (_, i) => ({ resource: "wide", user: `${name} ${i}`, detail: true }));
    const decisions = await Promise.all(checks.map((check) => client.check(check)));
    assert.deepEqual(new Set(decisions.map((decision) => decision.remaining)), new Set([99]));
    assert.ok(sent.length > 1, `it went as ${sent}`);
  });
}

test("a reservation is settled as it was checked", async () => {
  const check = { resource: "ai", user: 3, units: { tokens: 400 } };
  const reservation = await weir.reserve(check);
  assert.equal(reservation.decision.remaining, 600);
  check.units.tokens = 0;
  await reservation.settle({ units: { tokens: 150 } });
  assert.equal((await weir.peek(check)).remaining, 850);
  await assert.rejects(weir.settle({ ...check, id: "never" }, { cost: 0 }), { code: "unknown_id" });
  await (await weir.reserve({ resource: "no rule" })).settle({ cost: 0 });
});

test("without Weir the client fails open, or closed, and says so", async (t) => {
  const hung = nc.subscribe("hung");
  t.after(() => hung.unsubscribe());
  for (const subject of ["nobody.listens", "hung"]) {
    const connection: Connection = { request: (_, payload, options) => nc.request(subject, payload, options) };
    const told: unknown[] = [];
    const options = { timeoutMs: 50, onUnreachable: (error: unknown) => told.push(error) };
    assert.deepEqual(await new Weir(connection, options).check({ resource: "é\n", headers: true }), {
      allowed: true,
      resource: "é\n",
      degraded: true,
      headers: { "X-RateLimit-Resource": "%C3%A9%0A" },
    });
    const closed = await new Weir(connection, { ...options, failClosed: true }).peek({ resource: "call" });
    assert.deepEqual([closed.allowed, closed.reason], [false, "store_unavailable"]);
    assert.equal(told.filter((error) => error instanceof WeirError).length, 2);
  }
});

test("a client can fail closed only for the checks that have a key", async () => {
  const connection: Connection = { request: (_, payload, options) => nc.request("nobody.listens", payload, options) };
  const weir = new Weir(connection, { failClosedForKeys: true, onUnreachable: () => {} });
  const keyed = { resource: "call", api_key: "revoked" };
  for (const decision of [await weir.check(keyed), await weir.peek(keyed), (await weir.lease(keyed)).decision]) {
    assert.deepEqual([decision.allowed, decision.reason], [false, "store_unavailable"]);
  }
  assert.equal((await weir.check({ resource: "call", user: "ada", api_key: "" })).allowed, true);
});

test("bad settings are named", () => {
  assert.throws(() => new Weir(nc, { timeoutMs: 0 }), /timeoutMs/);
  assert.throws(() => new Weir(Promise.resolve(nc) as never), /await/);
});

test("a lease renews itself past its life, and frees its place on release", async () => {
  const { connection, sent } = observedConnection();
  const check = { resource: "sse", user: 4 };
  const lease = await new Weir(connection, longTimeout).lease(check);
  await eventually("five renewals", () => sent.filter((subject) => subject === "lease.renew").length >= 5);
  const second = await weir.lease(check);
  assert.deepEqual([second.decision.allowed, second.lost.aborted, lease.lost.aborted], [false, true, false]);
  await lease.release();
  const third = await weir.lease(check);
  assert.equal(third.decision.allowed, true);
  await third.release();
});

test("an expired lease is taken again if there is room, and otherwise is lost", async () => {
  const outage = observedConnection();
  const check = { resource: "sse", user: 5 };
  const lease = await new Weir(outage.connection, longTimeout).lease(check);
  const cutUntilTaken = async () => {
    outage.cut = true;
    let rival = await weir.lease(check);
    await eventually("the lease to expire", async () => {
      rival = rival.decision.allowed ? rival : await weir.lease(check);
      return rival.decision.allowed;
    });
    return rival;
  };

  await (await cutUntilTaken()).release();
  outage.sent.length = 0;
  outage.cut = false;
  await eventually("a renewal after the acquisition", () => /acquire.*renew/.test(outage.sent.join()));
  assert.equal(lease.lost.aborted, false);

  const rival = await cutUntilTaken();
  outage.cut = false;
  await eventually("the loss", () => lease.lost.aborted);
  assert.match(lease.lost.reason.message, /lost: limited/);
  await rival.release();
});

test("a client that fails closed loses a lease that it cannot renew", async () => {
  const outage = observedConnection();
  const lease = await new Weir(outage.connection, { ...longTimeout, failClosed: true }).lease({
    resource: "sse",
    user: 6,
  });
  outage.cut = true;
  await eventually("the loss", () => lease.lost.aborted);
  assert.match(lease.lost.reason.message, /cannot reach Weir/);
});
