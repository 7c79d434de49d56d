import { randomUUID } from "node:crypto";
import type { Reservation, Weir } from "./client.js";
import { explain } from "./mcp-explain.js";
import type { Check, Decision, Id } from "./messages.js";
import { canSettle } from "./units.js";
import { hasCode, WeirError } from "./wire.js";

/** The parts of a tool's result that matter here. */
export interface ToolResult {
  resultType?: string;
  requestState?: string;
  isError?: boolean;
  content?: { type: "text"; text: string }[];
  _meta?: Record<string, unknown>;
}

export function needsInput(result: ToolResult | undefined): boolean {
  return result?.resultType === "input_required";
}

/** What one replica tells another of a call whose next round has reached that one. */
export interface HandedCall {
  check: Check;
  rounds: number;
  decision: Decision | undefined;
  used: [string, number][];
}

/**
 * The account of one tool call, from its charge to its settlement. A tool that answers input_required is
 * run again with the input, in a further round of the same call, which is not charged.
 */
export class ToolCall {
  /** How many times the call has been served. */
  rounds = 0;
  readonly #used = new Map<string, number>();
  #decision: Decision | undefined;
  #reservation: Reservation | undefined;

  constructor(
    private readonly weir: Weir,
    public check: Check,
    private readonly broadcasts: boolean,
  ) {}

  get refused(): boolean {
    return this.#decision?.allowed === false;
  }

  handOver(): HandedCall {
    return { check: this.check, rounds: this.rounds, decision: this.#decision, used: [...this.#used] };
  }

  /** Makes this call, which has not been served, the one that another replica has handed over. */
  async takeOver({ check, rounds, decision, used }: HandedCall): Promise<ToolCall> {
    [this.check, this.rounds, this.#decision] = [check, rounds, decision];
    for (const [unit, amount] of used) {
      this.#used.set(unit, amount);
    }
    if (!this.broadcasts && this.#hasUnits()) {
      // Weir knows the check by its id, so this charges nothing. If it fails, the estimate stands.
      this.#reservation = await this.weir.reserve(check).catch(() => undefined);
    }
    return this;
  }

  #hasUnits(): boolean {
    return Object.keys(this.check.units ?? {}).length > 0;
  }

  /** Serves one round. */
  serve(runTool: () => Promise<ToolResult>, cancelled: AbortSignal): Promise<ToolResult> {
    this.rounds++;
    return this.broadcasts ? this.#runThenCharge(runTool) : this.#chargeThenRun(runTool, cancelled);
  }

  /** Closes the account of a call that asked for input and never got it. It never throws. */
  async abandon(): Promise<void> {
    if (!this.#decision) {
      // A tool that broadcasts has not been charged yet. There is no request left to answer with an error.
      await this.#charge().catch(() => {});
    }
    await this.#settle({ refund: false });
  }

  report(unit: string, amount: number): void {
    if (this.broadcasts || !canSettle(unit, this.check.units)) {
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
    const check = { ...this.check, resource: "broadcast.send", detail: true };
    const decision = await this.weir.broadcast({ check, recipients, payload }).catch((error: unknown) => {
      throw hasCode(error, "unavailable") ? this.#unconfirmed(check.resource, error) : error;
    });
    this.#decision = decision;
    if (!decision.allowed) {
      throw new Error(explain(check, decision));
    }
    return decision.recipients ?? 0;
  }

  async #chargeThenRun(runTool: () => Promise<ToolResult>, cancelled: AbortSignal): Promise<ToolResult> {
    if (!this.#decision) {
      const decision = await this.#charge();
      if (!decision.allowed) {
        return this.#refusal(decision);
      }
      if (decision.delay_ms) {
        this.#decision = await this.weir
          .hold(this.check, decision, { signal: cancelled })
          .catch(async (error: unknown) => {
            await this.#settle({ refund: true }); // The tool never ran.
            throw error;
          });
        if (!this.#decision.allowed) {
          await this.#settle({ refund: true });
          return this.#refusal(this.#decision);
        }
      }
    }
    let result: ToolResult | undefined;
    try {
      result = await runTool();
      return this.#withDecision(result);
    } finally {
      if (!needsInput(result)) {
        const failed = result === undefined || result.isError === true;
        // A cancelled call is not refunded, or cancelling would be a way to have work done for nothing.
        await this.#settle({ refund: failed && !cancelled.aborted });
      }
    }
  }

  /** Serves a tool that is charged by its broadcast, or as an ordinary call if it finishes without one. */
  async #runThenCharge(runTool: () => Promise<ToolResult>): Promise<ToolResult> {
    const running = runTool();
    const result = await running.catch(() => undefined);
    if (!needsInput(result)) {
      const decision = this.#decision ?? (await this.#charge());
      if (!decision.allowed) {
        return this.#refusal(decision);
      }
    }
    return this.#withDecision(await running); // This throws whatever the tool threw.
  }

  /** Records a broadcast that may have been charged, so that the call is not charged as well. */
  #unconfirmed(resource: string, cause: WeirError): WeirError {
    this.#decision ??= { allowed: true, resource, degraded: true };
    console.warn(`a broadcast of ${this.check.resource} was not confirmed: ${cause.message}`);
    // Weir's own message says to send it again. That is safe only with the same id, and a model's next call
    // would have a new one.
    const unknown = "so the broadcast may or may not have gone out; sending it again could notify twice";
    return new WeirError("unavailable", `cannot reach Weir, ${unknown}`, { cause });
  }

  /** Only a check with units is reserved, since Weir has to remember each reservation. */
  async #charge(): Promise<Decision> {
    if (this.#hasUnits()) {
      this.check = { ...this.check, id: this.check.id || randomUUID() }; // Another replica may have to settle it.
    }
    const check = { ...this.check, detail: true }; // A refusal then describes its rule.
    try {
      if (this.#hasUnits()) {
        this.#reservation = await this.weir.reserve(check);
      }
      this.#decision = this.#reservation?.decision ?? (await this.weir.check(check));
      return this.#decision;
    } catch (cause) {
      // The SDK turns this into an isError result, from which a model can correct its intent.
      throw cause instanceof WeirError ? new Error(`Cannot check the rate limit: ${cause.message}`, { cause }) : cause;
    }
  }

  /**
   * Replaces the reserved units by those that the tool reported. If it reported none, the reservation
   * stands, or is given back if `refund` is set.
   */
  async #settle({ refund }: { refund: boolean }): Promise<void> {
    let used = [...this.#used];
    if (used.length === 0 && refund) {
      used = Object.keys(this.check.units ?? {}).map((unit) => [unit, 0]);
    }
    if (used.length > 0) {
      await this.#reservation?.settle({ units: Object.fromEntries(used) }).catch((error: unknown) => {
        console.warn(`could not settle ${this.check.resource}; its estimate stands: ${error}`);
      });
    }
  }

  #refusal(decision: Decision): ToolResult {
    return this.#withDecision({ isError: true, content: [{ type: "text", text: explain(this.check, decision) }] });
  }

  #withDecision(result: ToolResult): ToolResult {
    if (!this.#decision) {
      return result;
    }
    // The gates are shown only if the application itself asked for detail.
    const { gates: _gates, ...brief } = this.#decision;
    return { ...result, _meta: { ...result._meta, "weir/decision": this.check.detail ? this.#decision : brief } };
  }
}
