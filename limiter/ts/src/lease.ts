import { setTimeout as sleep } from "node:timers/promises";
import type { Decision } from "./messages.js";
import { asDecision, hasCode, type WeirError } from "./wire.js";

/**
 * A caller's place under a concurrency limit. It renews itself each time a third of its time to live has passed.
 * If it expires nevertheless, it is acquired again.
 *
 * While Weir cannot be reached the lease is kept. A client that fails closed keeps it only until it would have
 * expired.
 */
export interface Lease {
  /** The answer to the first acquisition. */
  readonly decision: Decision;
  /** Aborts when the lease is refused or lost, with an Error that says why. */
  readonly lost: AbortSignal;
  /** Gives the place back. It never throws, and is safe to call twice and after a refusal. */
  release(): Promise<void>;
}

interface LeaseClient {
  send(verb: "acquire" | "renew" | "release"): Promise<unknown>;
  failClosed: boolean;
  onUnreachable(error: WeirError): void;
}

/**
 * The time to live of a lease that the client granted while Weir was unreachable. It is short, so that Weir
 * starts to count the lease soon after it is back.
 */
const unconfirmedTtlMs = 3000;

/**
 * Makes the lease for a decision, and starts to renew it if it was granted.
 * @internal
 */
export function holdLease(decision: Decision, client: LeaseClient): Lease {
  const lost = new AbortController();
  const released = new AbortController();
  let ended = Promise.resolve();
  if (!decision.allowed) {
    lost.abort(new Error(`the lease was refused: ${decision.reason}`));
  } else if (decision.lease_ttl_ms || decision.degraded) {
    ended = renewUntilEnded(decision.lease_ttl_ms ?? unconfirmedTtlMs, client, released.signal)
      .catch((cause: unknown) => {
        if (!released.signal.aborted) {
          lost.abort(new Error(`the lease was lost: ${(cause as Error).message}`, { cause }));
        }
      })
      // The release waits for the last renewal, which could otherwise take the place again. If the release
      // does not arrive, the lease expires.
      .then(() => client.send("release"))
      .then(ignore, ignore);
  }
  const release = (): Promise<void> => {
    released.abort();
    return ended;
  };
  return { decision, lost: lost.signal, release };
}

/** Renews until it throws, because the lease is lost or released. */
async function renewUntilEnded(firstTtlMs: number, client: LeaseClient, released: AbortSignal): Promise<void> {
  let ttl = firstTtlMs;
  let confirmed = performance.now();
  for (;;) {
    await sleep(ttl / 3, undefined, { signal: released, ref: false });
    const asked = performance.now();
    try {
      const decision = await renew(client);
      if (decision.allowed) {
        ttl = decision.lease_ttl_ms ?? ttl;
        confirmed = asked;
      } else if (decision.reason !== "overloaded" || performance.now() - confirmed >= 2 * ttl) {
        // An overloaded Weir has not said that the place is taken, so that refusal is borne for a while.
        throw new Error(decision.reason);
      }
    } catch (error) {
      if (!hasCode(error, "unavailable")) {
        throw error;
      }
      client.onUnreachable(error);
      if (client.failClosed && performance.now() - confirmed >= ttl) {
        throw error;
      }
    }
  }
}

/** Extends the lease, or acquires it again if it has expired. */
async function renew(client: LeaseClient): Promise<Omit<Decision, "resource">> {
  const renewal = (await client.send("renew")) as { held?: boolean } | null;
  return renewal?.held ? { allowed: true } : asDecision(await client.send("acquire"));
}

function ignore(): void {}
