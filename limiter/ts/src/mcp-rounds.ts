import { createHash } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { HandedCall, ToolCall } from "./mcp-call.js";
import type { Check } from "./messages.js";
import type { Connection } from "./wire.js";

/**
 * How many requests one charge pays for, which is as many as the official clients make. Without a bound, a
 * client could run a tool for ever by never giving it a usable answer.
 */
const maxRounds = 10;
/** How long a user may take to answer before the next round is charged anew. */
const maxPauseMs = 15 * 60_000;
const maxPausedPerCaller = 100;
const maxPaused = 10_000;
const subjectPrefix = "ratelimit.v1.round.";
/** How long another replica may take to hand a call over. */
const handOverTimeoutMs = 1000;

/** What must be the same in a result of input_required and in the request that continues the call. */
export interface Round {
  tool: string;
  arguments: unknown;
  requestState: unknown;
}

interface Paused {
  digest: string;
  call: ToolCall;
  expiry: NodeJS.Timeout;
  offer?: { unsubscribe(): void } | undefined;
}

/**
 * Remembers the paid calls whose tool has answered input_required, so that the request which brings the
 * input is not charged again.
 *
 * A client cannot forge a free round. Each answer of input_required pays for exactly one request, which must
 * have the same caller, tool, arguments and requestState. If that request reaches another replica, this one
 * hands the call over: it listens on a subject for each paused call, and answers there once.
 */
export class PausedCalls {
  /** Each caller's calls, oldest first. */
  readonly #byCaller = new Map<string, Paused[]>();
  #size = 0;

  constructor(private readonly nc: Connection) {}

  async pause(call: ToolCall, round: Round): Promise<void> {
    if (call.rounds >= maxRounds) {
      void call.abandon();
      return;
    }
    const caller = callerOf(call.check);
    this.#makeRoom(caller);
    const expiry = setTimeout(() => this.#remove(caller, paused).abandon(), maxPauseMs).unref();
    const paused: Paused = { digest: digestOf(call.check, round), call, expiry };
    this.#byCaller.set(caller, [...this.#callsOf(caller), paused]);
    this.#size++;
    try {
      paused.offer = this.nc.subscribe?.(subjectPrefix + paused.digest, {
        queue: "replicas",
        callback: (error, request) => {
          if (!error) {
            const handed = this.#callsOf(caller).includes(paused) ? this.#remove(caller, paused).handOver() : null;
            request.respond(new TextEncoder().encode(JSON.stringify(handed)));
          }
        },
      });
      // NATS must know of the subscription before the client can go on.
      await Promise.race([this.nc.flush?.(), sleep(handOverTimeoutMs, undefined, { ref: false })]);
    } catch {
      // The connection is closed, so a round on another replica is charged as a new call.
    }
  }

  /** Finds, and forgets, the paused call that a request continues. If there is none, it returns the new call. */
  async resume(call: ToolCall, round: Round): Promise<ToolCall> {
    const caller = callerOf(call.check);
    const digest = digestOf(call.check, round);
    const paused = this.#callsOf(caller).find((candidate) => candidate.digest === digest);
    if (paused) {
      return this.#remove(caller, paused);
    }
    const handed = await this.nc
      .request(subjectPrefix + digest, new Uint8Array(), { timeout: handOverTimeoutMs })
      .then(({ data }) => JSON.parse(new TextDecoder().decode(data)) as HandedCall | null)
      .catch(() => null);
    return handed?.rounds ? call.takeOver(handed) : call;
  }

  /**
   * Forgets one call if a bound is reached: the caller's own oldest if it has its full share, and otherwise
   * the oldest of whoever has the most.
   */
  #makeRoom(caller: string): void {
    let givesWay = caller;
    if (this.#callsOf(caller).length < maxPausedPerCaller) {
      if (this.#size < maxPaused) {
        return;
      }
      for (const [other, calls] of this.#byCaller) {
        if (calls.length > this.#callsOf(givesWay).length) {
          givesWay = other;
        }
      }
    }
    const [oldest] = this.#callsOf(givesWay);
    if (oldest) {
      void this.#remove(givesWay, oldest).abandon();
    }
  }

  #remove(caller: string, paused: Paused): ToolCall {
    clearTimeout(paused.expiry);
    paused.offer?.unsubscribe();
    const rest = this.#callsOf(caller).filter((other) => other !== paused);
    if (rest.length > 0) {
      this.#byCaller.set(caller, rest);
    } else {
      this.#byCaller.delete(caller);
    }
    this.#size--;
    return paused.call;
  }

  #callsOf(caller: string): Paused[] {
    return this.#byCaller.get(caller) ?? [];
  }
}

/** Names whoever makes a check: its principal within its tenant, or else its address. */
export function callerOf(check: Check): string {
  const kind = (["api_key", "user", "token"] as const).find((field) => check[field] !== undefined) ?? "ip";
  return JSON.stringify([check.tenant, kind, check[kind]]);
}

function digestOf(check: Check, round: Round): string {
  const { tool, arguments: args, requestState } = round;
  const parts = [callerOf(check), check.service, check.resource, tool, args ?? {}, requestState ?? ""];
  return createHash("sha256").update(JSON.stringify(parts, withSortedKeys)).digest("hex");
}

/** A client may order the same arguments differently in each round. */
function withSortedKeys(_key: string, value: unknown): unknown {
  if (value === null || typeof value !== "object" || Array.isArray(value)) {
    return value;
  }
  return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
}
