// Charges the requests of an MCP session that are not tool calls, as the Go middleware and the proxy do.
import type { Weir } from "./client.js";
import { explain } from "./mcp-explain.js";
import { callerOf } from "./mcp-rounds.js";
import type { Check } from "./messages.js";

/**
 * The requests that are not charged, since refusing one does harm: a task runs on, or the client gives its
 * session up. Each kind has an allowance of its own.
 */
const errands = new Map([
  ["ping", "upkeep"],
  ["subscriptions/listen", "upkeep"],
  ["tasks/cancel", "cancellation"],
]);
const errandsPerMinute = 600;
/** Past so many in one minute, further callers' errands are charged. */
const maxCallers = 65_536;
/** JSON-RPC's code for an error of the server's own. */
const serverError = -32000;

export class SessionLimiter {
  #minute = 0;
  readonly #counts = new Map<string, number>();

  constructor(private readonly weir: Weir) {}

  /** Returns when the request may go on, and throws a JSON-RPC error if it may not. */
  async admit(method: string, check: Check, cancelled: AbortSignal): Promise<void> {
    if (await this.#isFree(errands.get(method), check)) {
      return;
    }
    const asked = await this.weir.check({ ...check, detail: true });
    const decision = await this.weir.hold(check, asked, { signal: cancelled });
    if (!decision.allowed) {
      const { gates: _gates, ...brief } = decision;
      throw Object.assign(new Error(explain(check, decision)), { code: serverError, data: { "weir/decision": brief } });
    }
  }

  /** Nothing is free for a caller whom an operator has blocked, or whose key is invalid. */
  async #isFree(errand: string | undefined, check: Check): Promise<boolean> {
    if (!errand || !this.#count(errand + callerOf(check))) {
      return false;
    }
    const { reason, rule } = await this.weir.peek(check);
    return reason !== "invalid_key" && (reason !== "blocked" || Boolean(rule));
  }

  #count(key: string): boolean {
    const minute = Math.floor(Date.now() / 60_000);
    if (minute !== this.#minute) {
      this.#minute = minute;
      this.#counts.clear();
    }
    const count = this.#counts.get(key) ?? 0;
    if (count === 0 ? this.#counts.size >= maxCallers : count >= errandsPerMinute) {
      return false;
    }
    this.#counts.set(key, count + 1);
    return true;
  }
}
