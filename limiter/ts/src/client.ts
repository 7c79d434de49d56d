import { randomUUID } from "node:crypto";
import { Batcher } from "./batch.js";
import { hold } from "./hold.js";
import { holdLease, type Lease } from "./lease.js";
import { LoadCollector } from "./load.js";
import type { Broadcast, Check, Decision, RuleUsage, Usage } from "./messages.js";
import { WaitingRoom, type WaitOptions } from "./wait.js";
import { asDecision, type Connection, encode, exchange, hasCode, throwIfError, WeirError } from "./wire.js";

export interface WeirOptions {
  /**
   * How long a check may take before it is decided without Weir. The default is 1000. Keep it above 500. An
   * overloaded Weir takes that long to refuse a check, so with a shorter time-out a flood would make checks fail open.
   */
  timeoutMs?: number;
  /** Refuses checks, as store_unavailable, while Weir cannot be reached. */
  failClosed?: boolean;
  /** Does so for the checks that have an `api_key`, since only Weir knows whether that is valid. */
  failClosedForKeys?: boolean;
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
 * Asks Weir whether a call may go ahead. Use one for the whole process, because it sends concurrent checks
 * together.
 *
 * A wrong request throws a WeirError. When Weir cannot be reached the client decides by itself within
 * its time-out, and marks the decision `degraded`.
 */
export class Weir {
  readonly #nc: Connection;
  readonly #options: Required<WeirOptions>;
  readonly #checks: Batcher;
  readonly #settlements: Batcher;
  readonly #load: LoadCollector;
  readonly #waiting: WaitingRoom;

  /** The connection stays the caller's to close. Connect with `maxReconnectAttempts: -1`. */
  constructor(nc: Connection, options: WeirOptions = {}) {
    const { timeoutMs = 1000, onUnreachable = occasionalWarning() } = options;
    const { failClosed = false, failClosedForKeys = false } = options;
    if (typeof nc?.request !== "function") {
      throw new TypeError("new Weir: needs a NATS connection; is an await missing before connect()?");
    }
    if (!(timeoutMs >= 1 && timeoutMs <= maxTimeoutMs)) {
      throw new RangeError(`timeoutMs: ${timeoutMs} is not from 1 to ${maxTimeoutMs}`);
    }
    this.#nc = nc;
    this.#options = { timeoutMs, failClosed, failClosedForKeys, onUnreachable };
    this.#checks = new Batcher(nc, timeoutMs, { alone: "check", together: "batch" });
    this.#settlements = new Batcher(nc, timeoutMs, { alone: "settle", together: "settle" });
    this.#load = new LoadCollector(nc);
    this.#waiting = new WaitingRoom({
      timeoutMs,
      check: (check) => this.check(check),
      decideAlone: (check) => this.#decide(check, Promise.reject(new WeirError("unavailable", "Weir does not answer"))),
      giveBack: (check) => this.#giveBack(check),
    });
  }

  /** @internal */
  get connection(): Connection {
    return this.#nc;
  }

  /** Charges a call if every rule admits it. If the decision has a `delay_ms`, go ahead after that wait. */
  async check(check: Check): Promise<Decision> {
    return this.#decide(check, this.#checks.ask(encode(check)).then(throwIfError));
  }

  /**
   * Returns when it is time to make a call, under any rule. The client's callers go in the order in which they
   * came, and a call is at most one hit. While Weir or Redis is away, calls keep to the last pace that it knew.
   *
   * It returns a refusal only if waiting cannot help, or after six refusals that have no exact retry time.
   */
  async wait(check: Check, options: WaitOptions = {}): Promise<Decision> {
    return this.#waiting.wait(withId(check), options);
  }

  /**
   * Sleeps for a decision's delay, as a server does for a request. If the signal ends that, it gives the turn back
   * and throws. It returns the decision, or a refusal if the process holds too many calls already, or if the call
   * woke well after its turn and no new one is free.
   */
  async hold(check: Check, decision: Decision, { signal }: WaitOptions = {}): Promise<Decision> {
    return hold(this.#waiting.asker, check, decision, signal);
  }

  /** A turn that cannot be given back passes unused, which keeps the limit. */
  async #giveBack(check: Check): Promise<void> {
    const units = Object.fromEntries(Object.keys(check.units ?? {}).map((unit) => [unit, 0]));
    await this.settle(check, { cost: 0, units }).catch(() => {});
  }

  /** Returns the decision that a check would get, and charges nothing. */
  async peek(check: Check): Promise<Decision> {
    return this.#decide(check, this.#send("peek", check));
  }

  /**
   * Says how much a caller has used under each rule that counts per the given fields, such as `tenant` or
   * `user`. Nothing is charged. It never fails open: without Weir it throws `unavailable`.
   */
  async usage(identity: Partial<Check>): Promise<RuleUsage[]> {
    const reply = (await this.#send("usage", identity)) as { usage?: RuleUsage[] } | null;
    if (!Array.isArray(reply?.usage)) {
      throw new WeirError("unavailable", "something else answered; does a stream cover Weir's subjects?");
    }
    return reply.usage;
  }

  /** Checks an estimate that is corrected afterwards. It gives the check an id if it has none. */
  async reserve(check: Check): Promise<Reservation> {
    const sent = withId(check);
    const decision = await this.check(sent);
    const settle = async (used: Usage): Promise<void> => {
      try {
        if (decision.allowed) {
          await this.settle(sent, used);
        }
      } catch (error) {
        // Weir does not know a check that it never counted, and then there is nothing to correct.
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
    throwIfError(await this.#settlements.ask(encode({ check, cost: used.cost, units: used.units })));
  }

  /** Asks for a place under a concurrency limit. If the decision allows it, it is held until released. */
  async lease(check: Check): Promise<Lease> {
    const sent = withId(check);
    const decision = await this.#decide(sent, this.#send("lease.acquire", sent));
    return holdLease(decision, { ...this.#options, send: (verb) => this.#send(`lease.${verb}`, sent) });
  }

  /**
   * Charges the publisher once and, if that is allowed, has Weir notify every recipient. It never fails
   * open, since nothing would be delivered. To be able to send it again safely, give the check an id.
   */
  async broadcast({ check, recipients, payload }: Broadcast): Promise<Decision> {
    const sent = withId({ ...check, resource: check.resource || "broadcast.send" });
    return asDecision(await this.#send("broadcast", { check: sent, recipients, payload }, broadcastTimeoutMs));
  }

  /**
   * Tells Weir how a call that a service has served went, so that the policy's adaptive limits can follow the
   * service's load. Set `failed` only if the fault was the service's. Calls are summed up, and sent once a second.
   */
  reportCall(service: string, tookMs: number, failed = false): void {
    this.#load.add(service, tookMs, failed);
  }

  #send(subject: string, request: object, timeoutMs = this.#options.timeoutMs): Promise<unknown> {
    return exchange(this.#nc, subject, encode(request), timeoutMs);
  }

  /** Reads Weir's decision, or makes one if Weir gave none. */
  async #decide(check: Check, reply: Promise<unknown>): Promise<Decision> {
    try {
      return asDecision(await reply);
    } catch (error) {
      if (!hasCode(error, "unavailable")) {
        throw error;
      }
      this.#options.onUnreachable(error);
      const closed = this.#options.failClosed || (this.#options.failClosedForKeys && (check.api_key ?? "") !== "");
      return {
        ...(closed ? { allowed: false, reason: "store_unavailable" } : { allowed: true }),
        resource: check.resource,
        degraded: true,
        ...(check.headers && { headers: { "X-RateLimit-Resource": printable(check.resource) } }),
      };
    }
  }
}

/**
 * Gives a check an id if it has none. It returns a deep copy, because Weir recognises a check by all of its
 * fields, and the caller could change them before it is sent again.
 */
function withId(check: Check): Check {
  const hasId = (check.id ?? "") !== "";
  return JSON.parse(encode({ ...check, id: hasId ? check.id : randomUUID() }));
}

/**
 * Percent-encodes "%" and all but printable ASCII, as Weir does in a header. Passing the text through a Buffer
 * replaces lone surrogates, on which encodeURIComponent would throw.
 */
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
