// Measures the client beside one request a check, on the standard workload of `make bench`.
// Its arguments are passed to `weir serve`, as in `npm run bench -- --redis redis://127.0.0.1:6379`.
import type { Check, Decision } from "weir-client";
import { serve } from "./serve.js";

const rounds = 15;
const roundMs = 400;
const inFlight = 256;

function randomCheck(): Check {
  const identity = Math.floor(Math.random() * 10_000);
  const ip = `10.0.${identity >> 8}.${identity & 255}`;
  return { resource: "bench.call", ip, user: `u${identity}`, tenant: `t${identity % 100}` };
}

async function checksPerSecond(ask: (check: Check) => Promise<Decision>): Promise<number> {
  const start = performance.now();
  let checks = 0;
  const caller = async (): Promise<void> => {
    for (; performance.now() - start < roundMs; checks++) {
      const decision = await ask(randomCheck());
      if (!decision.allowed || decision.degraded) {
        throw new Error(`the measurement is spoilt by ${JSON.stringify(decision)}`);
      }
    }
  };
  await Promise.all(Array.from({ length: inFlight }, caller));
  return (checks * 1000) / (performance.now() - start);
}

function summary(values: number[], digits: number): string {
  const sorted = [...values].sort((a, b) => a - b).map((value) => value.toFixed(digits));
  return `${sorted[sorted.length >> 1]} (${sorted[0]} to ${sorted.at(-1)})`;
}

const { nc, weir, stop } = await serve("extends: bench", ...process.argv.slice(2));
const results: { client: number; plain: number }[] = [];
for (let round = 0; round <= rounds; round++) {
  results.push({
    client: await checksPerSecond((check) => weir.check(check)),
    plain: await checksPerSecond(async (check) => {
      const reply = await nc.request("ratelimit.v1.check", JSON.stringify(check));
      return reply.json();
    }),
  });
}
await stop();

const counted = results.slice(1); // The first round warms the compiler up.
const clientRates = counted.map((round) => round.client);
const plainRates = counted.map((round) => round.plain);
const ratios = counted.map((round) => round.client / round.plain);
console.log(`checks a second through the client: ${summary(clientRates, 0)}`);
console.log(`with one request a check:           ${summary(plainRates, 0)}`);
console.log(`the ratio within each round:        ${summary(ratios, 2)}`);
