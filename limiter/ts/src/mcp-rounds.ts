import { createHash } from "node:crypto";
import type { ToolCall } from "./mcp-call.js";
import type { Check } from "./messages.js";

/**
 * How many requests one charge pays for, which is as many as the official clients make. Without a bound, a
 * client could run a tool for ever by never giving it a usable answer.
 */
const maxRounds = 10;
/** How long a user may take to answer before the next round is charged anew. */
const maxPauseMs = 15 * 60_000;
const maxPausedPerCaller = 100;
const maxPaused = 10_000;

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
}

/**
 * Remembers the paid calls whose tool has answered input_required, so that the request which brings the
 * input is not charged again.
 *
 * A client cannot forge a free round. Each answer of input_required pays for exactly one request, which must
 * have the same caller, tool, arguments and requestState. Only this process knows of the answer, so a round
 * that reaches another replica is charged as a new call.
 */
export class PausedCalls {
  /** Each caller's calls, oldest first. */
  readonly #byCaller = new Map<string, Paused[]>();
  #size = 0;

  pause(call: ToolCall, round: Round): void {
    if (call.rounds >= maxRounds) {
      void call.abandon();
      return;
    }
    const caller = callerOf(call.check);
    this.#makeRoom(caller);
    const expiry = setTimeout(() => this.#remove(caller, paused).abandon(), maxPauseMs).unref();
    const paused = { digest: digestOf(call.check, round), call, expiry };
    this.#byCaller.set(caller, [...this.#callsOf(caller), paused]);
    this.#size++;
  }

  /** Finds, and forgets, the paused call that a request continues. */
  resume(check: Check, round: Round): ToolCall | undefined {
    const caller = callerOf(check);
    const digest = digestOf(check, round);
    const paused = this.#callsOf(caller).find((candidate) => candidate.digest === digest);
    return paused && this.#remove(caller, paused);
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
function callerOf(check: Check): string {
  const kind = (["api_key", "user", "token"] as const).find((field) => check[field] !== undefined) ?? "ip";
  return JSON.stringify([check.tenant, kind, check[kind]]);
}

function digestOf(check: Check, round: Round): string {
  const parts = [check.service, check.resource, round.tool, round.arguments ?? {}, round.requestState ?? ""];
  return createHash("sha256").update(JSON.stringify(parts, withSortedKeys)).digest("base64");
}

/** A client may order the same arguments differently in each round. */
function withSortedKeys(_key: string, value: unknown): unknown {
  if (value === null || typeof value !== "object" || Array.isArray(value)) {
    return value;
  }
  return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
}
