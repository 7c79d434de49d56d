import { setTimeout as sleep } from "node:timers/promises";
import type { Reservation, Weir } from "./client.js";
import type { Check, Decision, Id } from "./messages.js";
import { hasCode, WeirError } from "./wire.js";

interface Result {
  isError?: boolean;
  content?: { type: "text"; text: string }[];
  _meta?: Record<string, unknown>;
}

/** One tool call, from its charge to its settlement. */
export class ToolCall {
  readonly #used = new Map<string, number>();
  #broadcast: Decision | undefined;

  constructor(
    private readonly weir: Weir,
    private readonly check: Check,
    private readonly broadcasts: boolean,
    private readonly cancelled: AbortSignal,
  ) {}

  async serve(tool: () => Promise<unknown>): Promise<Result> {
    if (this.broadcasts) {
      const outcome = tool();
      await Promise.allSettled([outcome]);
      const decision = this.#broadcast ?? (await this.#charge()).decision;
      return withDecision(decision.allowed ? ((await outcome) as Result) : this.#refusal(decision), decision);
    }
    const { decision, settle } = await this.#charge();
    if (!decision.allowed) {
      return withDecision(this.#refusal(decision), decision);
    }
    if (decision.delay_ms) {
      await sleep(decision.delay_ms, undefined, { signal: this.cancelled });
    }
    let result: Result | undefined;
    try {
      result = (await tool()) as Result;
      return withDecision(result, decision);
    } finally {
      await this.#settle(settle, result === undefined || result.isError === true);
    }
  }

  report(unit: string, amount: number): void {
    if (this.broadcasts || !Object.hasOwn(this.check.units ?? {}, unit)) {
      throw new Error(`report: ${this.check.resource} reserves no "${unit}"; list it in its units (0 is enough)`);
    }
    if (!Number.isSafeInteger(amount) || amount < 0) {
      throw new RangeError(`report: ${amount} ${unit} is not a whole number of zero or more`);
    }
    this.#used.set(unit, (this.#used.get(unit) ?? 0) + amount);
  }

  async broadcast(recipients: readonly Id[], payload: unknown): Promise<number> {
    if (!this.broadcasts) {
      throw new Error("broadcast: set broadcasts for this tool in limitTools, or it would be charged twice");
    }
    const check = { ...this.check, resource: "broadcast.send" };
    const decision = await this.weir.broadcast({ check, recipients, payload }).catch((error: unknown) => {
      throw hasCode(error, "unavailable") ? this.#unconfirmed(check.resource, error) : error;
    });
    this.#broadcast = decision;
    if (!decision.allowed) {
      throw new Error(explain(decision, check));
    }
    return decision.recipients ?? 0;
  }

  /**
   * Keeps a broadcast that may have been charged from being charged again as a call. Weir's own message is not
   * passed on: it invites a resend, but each tool call has a new id.
   */
  #unconfirmed(resource: string, cause: WeirError): WeirError {
    this.#broadcast ??= { allowed: true, resource, degraded: true };
    console.warn(`a broadcast of ${this.check.resource} was not confirmed: ${cause.message}`);
    const unknown = "so the broadcast may or may not have gone out; sending it again could notify twice";
    return new WeirError("unavailable", `cannot reach Weir, ${unknown}`, { cause });
  }

  /** Only a check with units is reserved, since Weir has to remember each reservation. */
  async #charge(): Promise<Reservation> {
    try {
      return Object.keys(this.check.units ?? {}).length > 0
        ? await this.weir.reserve(this.check)
        : { decision: await this.weir.check(this.check), settle: async () => {} };
    } catch (cause) {
      // The SDK turns this into an isError result, from which a model can correct its intent.
      throw cause instanceof WeirError ? new Error(`Cannot check the rate limit: ${cause.message}`, { cause }) : cause;
    }
  }

  async #settle(settle: Reservation["settle"], failed: boolean): Promise<void> {
    // A cancelled call is not refunded, or cancelling would be a way to have work done for nothing.
    const refund = this.#used.size === 0 && failed && !this.cancelled.aborted;
    const used = refund ? Object.keys(this.check.units ?? {}).map((unit) => [unit, 0] as const) : [...this.#used];
    if (used.length > 0) {
      await settle({ units: Object.fromEntries(used) }).catch((error: unknown) => {
        console.warn(`could not settle ${this.check.resource}; its estimate stands: ${error}`);
      });
    }
  }

  #refusal(decision: Decision): Result {
    return { isError: true, content: [{ type: "text", text: explain(decision, this.check) }] };
  }
}

function withDecision(result: Result, decision: Decision): Result {
  return { ...result, _meta: { ...result._meta, "weir/decision": decision } };
}

/** Tells a model what happened and what to do about it. */
function explain(decision: Decision, check: Check): string {
  const seconds = Math.ceil((decision.retry_after_ms ?? 0) / 1000);
  const retry = seconds > 0 ? `Try again in ${seconds} second${seconds === 1 ? "" : "s"}.` : "Try again later.";
  switch (decision.reason) {
    case "forbidden": {
      const hint = check.intent ? "" : ": the call lacks a required scope, or an intent in _meta.intent";
      return `Forbidden by rule ${decision.rule}${hint}. Waiting will not help.`;
    }
    case "over_capacity":
      return `The call asks for more than rule ${decision.rule} ever allows. Waiting will not help; ask for less.`;
    case "overloaded":
    case "store_unavailable":
      return `The service is unavailable. ${retry}`;
    default:
      return `Rate limit exceeded for ${decision.resource}. ${retry}`;
  }
}
