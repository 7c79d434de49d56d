import { setTimeout as sleep } from "node:timers/promises";
import type { Decision } from "./messages.js";
import { asDecision, hasCode, type WeirError } from "./wire.js";

/**
 * A place under a concurrency limit. It renews itself three times per life, and if it has expired all
 * the same it is acquired again. While Weir cannot be reached it is kept, unless the client fails
 * closed: then it is lost once it has expired.
 */
export interface Lease {
  /** The answer to the first acquisition. */
  readonly decision: Decision;
  /** Aborts when the lease is refused or lost, with an Error that says why. */
  readonly lost: AbortSignal;
  /** Gives the place back. It never throws, and is safe to call twice and after a refusal. */
  release(): Promise<void>;
}

interface Holder {
  send(verb: "acquire" | "renew" | "release"): Promise<unknown>;
  failClosed: boolean;
  onUnreachable(error: WeirError): void;
}

/** Stands in for the life of a lease that was granted without Weir. */
const unconfirmedTtlMs = 3000;

/** @internal */
export function hold(decision: Decision, holder: Holder): Lease {
  const lost = new AbortController();
  const released = new AbortController();
  let ended = Promise.resolve();
  if (!decision.allowed) {
    lost.abort(new Error(`the lease was refused: ${decision.reason}`));
  } else if (decision.lease_ttl_ms || decision.degraded) {
    ended = keep(decision.lease_ttl_ms ?? unconfirmedTtlMs, holder, released.signal)
      .catch((cause: unknown) => {
        if (!released.signal.aborted) {
          lost.abort(new Error(`the lease was lost: ${(cause as Error).message}`, { cause }));
        }
      })
      // Releasing only now keeps it from overtaking a renewal. If it is lost, the lease expires.
      .then(() => holder.send("release"))
      .then(ignore, ignore);
  }
  const release = (): Promise<void> => {
    released.abort();
    return ended;
  };
  return { decision, lost: lost.signal, release };
}

/** Renews until it throws, because the lease is lost or released. */
async function keep(firstTtlMs: number, holder: Holder, released: AbortSignal): Promise<void> {
  let ttl = firstTtlMs;
  let confirmed = performance.now();
  for (;;) {
    await sleep(ttl / 3, undefined, { signal: released, ref: false });
    const asked = performance.now();
    try {
      const decision = await renew(holder);
      if (decision.allowed) {
        ttl = decision.lease_ttl_ms ?? ttl;
        confirmed = asked;
      } else if (decision.reason !== "overloaded" || performance.now() - confirmed >= 2 * ttl) {
        throw new Error(decision.reason);
      }
    } catch (error) {
      if (!hasCode(error, "unavailable")) {
        throw error;
      }
      holder.onUnreachable(error);
      if (holder.failClosed && performance.now() - confirmed >= ttl) {
        throw error;
      }
    }
  }
}

async function renew(holder: Holder): Promise<Omit<Decision, "resource">> {
  const renewal = (await holder.send("renew")) as { held?: boolean } | null;
  return renewal?.held ? { allowed: true } : asDecision(await holder.send("acquire"));
}

function ignore(): void {}
