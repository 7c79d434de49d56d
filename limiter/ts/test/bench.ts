// Measures the client beside one request a check, on the mixed load of `make bench`.
// Its arguments are passed to `weir serve`, as in `npm run bench -- --redis redis://127.0.0.1:6379`.
import { randomUUID } from "node:crypto";
import type { Check, Decision } from "weir-client";
import { serve } from "./serve.js";

const rounds = 15;
const roundMs = 400;
const inFlight = 256;

/** One way of sending a check, and of sending one that is then settled. */
interface Door {
  check(check: Check): Promise<Decision>;
  reserveAndSettle(check: Check): Promise<Decision>;
}

const used = { units: { tokens: 7 } };
const below = (bound: number): number => Math.floor(Math.random() * bound);

/** One call in five is reserved and settled, and one in a hundred is an export, which is refused. */
async function call(door: Door): Promise<void> {
  const identity = below(20_000);
  const check: Check = {
    resource: "mcp.tool.get_person",
    service: "registry-mcp",
    operation: "read",
    ip: `10.0.${identity >> 8}.${identity & 255}`,
    user: `u${identity}`,
    tenant: `t${identity % 2000}`,
    scopes: ["registry.read", "activity.read"],
    ...(below(2) === 0 ? { detail: true } : { headers: true }),
  };
  const draw = below(100);
  let decision: Decision;
  if (draw === 0) {
    decision = await door.check({ ...check, resource: "data-export", user: `exporter${below(20)}` });
  } else if (draw <= 20) {
    decision = await door.reserveAndSettle({ ...check, units: { tokens: 20 } });
  } else {
    decision = await door.check(check);
  }
  if (decision.degraded || (!decision.allowed && draw !== 0)) {
    throw new Error(`the measurement is spoilt by ${JSON.stringify(decision)}`);
  }
}

async function callsPerSecond(door: Door): Promise<number> {
  const start = performance.now();
  let calls = 0;
  const caller = async (): Promise<void> => {
    for (; performance.now() - start < roundMs; calls++) {
      await call(door);
    }
  };
  await Promise.all(Array.from({ length: inFlight }, caller));
  return (calls * 1000) / (performance.now() - start);
}

function summary(values: number[], digits: number): string {
  const sorted = [...values].sort((a, b) => a - b).map((value) => value.toFixed(digits));
  return `${sorted[sorted.length >> 1]} (${sorted[0]} to ${sorted.at(-1)})`;
}

const { nc, weir, stop } = await serve("extends: platform", ...process.argv.slice(2));
const client: Door = {
  check: (check) => weir.check(check),
  async reserveAndSettle(check) {
    const reservation = await weir.reserve(check);
    await reservation.settle(used);
    return reservation.decision;
  },
};
const plain: Door = {
  check: async (check) => (await nc.request("ratelimit.v1.check", JSON.stringify(check))).json(),
  async reserveAndSettle(unnamed) {
    const check = { ...unnamed, id: randomUUID() };
    const decision = await this.check(check);
    await nc.request("ratelimit.v1.settle", JSON.stringify({ check, ...used }));
    return decision;
  },
};
const results: { client: number; plain: number }[] = [];
for (let round = 0; round <= rounds; round++) {
  results.push({ client: await callsPerSecond(client), plain: await callsPerSecond(plain) });
}
await stop();

const counted = results.slice(1); // The first round warms the compiler up.
const clientRates = counted.map((round) => round.client);
const plainRates = counted.map((round) => round.plain);
const ratios = counted.map((round) => round.client / round.plain);
console.log(`calls a second through the client:  ${summary(clientRates, 0)}`);
console.log(`with one request a check:           ${summary(plainRates, 0)}`);
console.log(`the ratio within each round:        ${summary(ratios, 2)}`);
