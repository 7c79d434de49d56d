import { randomUUID } from "node:crypto";
import { Batcher } from "./batch.js";
import { hold, type Lease } from "./lease.js";
import type { Broadcast, Check, Decision, Usage } from "./messages.js";
import { asDecision, type Connection, encode, exchange, hasCode, unlessError, type WeirError } from "./wire.js";

export interface WeirOptions {
  /**
   * How long a check may take before it is decided without Weir. The default is 1000. Weir takes up to
   * 500 ms to say that it is overloaded, so a flood can outlast a shorter one.
   */
  timeoutMs?: number;
  /** Refuses checks, as store_unavailable, while Weir cannot be reached. */
  failClosed?: boolean;
  /** Called for each check or renewal that Weir did not answer. The default warns at most once in 10 s. */
  onUnreachable?: (error: WeirError) => void;
}

/** A check that can be settled. */
export interface Reservation {
  readonly decision: Decision;
  /** Replaces what was charged by what was used, once. After a refusal it does nothing. */
  settle(used: Usage): Promise<void>;
}

const maxTimeoutMs = 2 ** 31 - 1; // Past this, a timer fires at once.
const broadcastTimeoutMs = 10_000;

/**
 * Asks Weir whether a call may go ahead. Share one: concurrent checks then share messages.
 *
 * A wrong request throws a WeirError. When Weir cannot be reached the client decides by itself within
 * its time-out, and marks the decision `degraded`.
 */
export class Weir {
  readonly #nc: Connection;
  readonly #options: Required<WeirOptions>;
  readonly #batcher: Batcher;

  /** The connection stays the caller's to close. Connect with `maxReconnectAttempts: -1`. */
  constructor(nc: Connection, options: WeirOptions = {}) {
    const { timeoutMs = 1000, failClosed = false, onUnreachable = occasionalWarning() } = options;
    if (typeof nc?.request !== "function") {
      throw new TypeError("new Weir: needs a NATS connection; is an await missing before connect()?");
    }
    if (!(timeoutMs >= 1 && timeoutMs <= maxTimeoutMs)) {
      throw new RangeError(`timeoutMs: ${timeoutMs} is not from 1 to ${maxTimeoutMs}`);
    }
    this.#nc = nc;
    this.#options = { timeoutMs, failClosed, onUnreachable };
    this.#batcher = new Batcher(nc, timeoutMs);
  }

  /** Charges a call if every rule admits it. If the decision has a `delay_ms`, go ahead after that wait. */
  async check(check: Check): Promise<Decision> {
    return this.#decide(check, this.#batcher.ask(encode(check)).then(unlessError));
  }

  /** Returns the decision that a check would get, and charges nothing. */
  async peek(check: Check): Promise<Decision> {
    return this.#decide(check, this.#send("peek", check));
  }

  /** Checks an estimate that is corrected afterwards. It gives the check an id if it has none. */
  async reserve(check: Check): Promise<Reservation> {
    const sent = identified(check);
    const decision = await this.check(sent);
    const settle = async (used: Usage): Promise<void> => {
      try {
        if (decision.allowed) {
          await this.settle(sent, used);
        }
      } catch (error) {
        const uncounted = decision.degraded || decision.reset === undefined;
        if (!(uncounted && hasCode(error, "unknown_id"))) {
          throw error;
        }
      }
    };
    return { decision, settle };
  }

  /** Settles a check that had an id, given exactly as it was checked. It is safe to repeat. */
  async settle(check: Check, used: Usage): Promise<void> {
    await this.#send("settle", { check, cost: used.cost, units: used.units });
  }

  /** Asks for a place under a concurrency limit. If the decision allows it, it is held until released. */
  async lease(check: Check): Promise<Lease> {
    const sent = identified(check);
    const decision = await this.#decide(sent, this.#send("lease.acquire", sent));
    return hold(decision, { ...this.#options, send: (verb) => this.#send(`lease.${verb}`, sent) });
  }

  /**
   * Charges the publisher once and, if that is allowed, has Weir notify every recipient. It never fails
   * open, since nothing would be delivered. To be able to send it again safely, give the check an id.
   */
  async broadcast({ check, recipients, payload }: Broadcast): Promise<Decision> {
    const sent = identified({ ...check, resource: check.resource || "broadcast.send" });
    return asDecision(await this.#send("broadcast", { check: sent, recipients, payload }, broadcastTimeoutMs));
  }

  #send(subject: string, request: object, timeoutMs = this.#options.timeoutMs): Promise<unknown> {
    return exchange(this.#nc, subject, encode(request), timeoutMs);
  }

  async #decide(check: Check, reply: Promise<unknown>): Promise<Decision> {
    try {
      return asDecision(await reply);
    } catch (error) {
      if (!hasCode(error, "unavailable")) {
        throw error;
      }
      this.#options.onUnreachable(error);
      return {
        ...(this.#options.failClosed ? { allowed: false, reason: "store_unavailable" } : { allowed: true }),
        resource: check.resource,
        degraded: true,
        ...(check.headers && { headers: { "X-RateLimit-Resource": printable(check.resource) } }),
      };
    }
  }
}

/** Copies the check, because Weir recognises it by all of its fields and the caller could change them. */
function identified(check: Check): Check {
  const { id = "" } = check;
  return JSON.parse(encode({ ...check, id: id === "" || id === null ? randomUUID() : id }));
}

/** Percent-encodes whatever could end a header, as Weir does. */
function printable(text: string): string {
  return Buffer.from(text)
    .toString()
    .replace(/[^ -$&-~]+/g, encodeURIComponent);
}

function occasionalWarning(): (error: WeirError) => void {
  let last = Number.NEGATIVE_INFINITY;
  return (error) => {
    if (performance.now() - last >= 10_000) {
      last = performance.now();
      console.warn(`deciding rate limits without Weir: ${error.message}`);
    }
  };
}
