import { type Connection, exchange, hasCode } from "./wire.js";

/**
 * Weir takes up to 1000 checks in a batch. But if every caller waited for one message, this process and Weir would
 * take turns. With several messages under way, each works while the other does.
 */
const maxBatch = 128;

interface PendingCheck {
  json: string;
  resolve(reply: unknown): void;
  reject(error: unknown): void;
}

/** Gathers the checks, or the settlements, of one turn of the event loop, and sends them in few messages. */
export class Batcher {
  #waiting: PendingCheck[] = [];

  constructor(
    private readonly nc: Connection,
    private readonly timeoutMs: number,
    private readonly subjects: { alone: "check" | "settle"; together: "batch" | "settle" },
  ) {}

  /** Resolves to the check's reply. In a batch, that may be an object that holds an error. */
  ask(json: string): Promise<unknown> {
    return new Promise((resolve, reject) => {
      const waiting = this.#waiting.push({ json, resolve, reject });
      if (waiting === 1) {
        setImmediate(() => this.#flush());
      } else if (waiting === maxBatch) {
        this.#flush();
      }
    });
  }

  #flush(): void {
    if (this.#waiting.length > 0) {
      void this.#send(this.#waiting.splice(0), performance.now() + this.timeoutMs);
    }
  }

  async #send(pending: PendingCheck[], deadline: number): Promise<void> {
    const timeout = Math.max(1, Math.ceil(deadline - performance.now()));
    const joined = pending.map((check) => check.json).join(",");
    try {
      const replies =
        pending.length === 1
          ? [await exchange(this.nc, this.subjects.alone, joined, timeout)]
          : await exchange(this.nc, this.subjects.together, `[${joined}]`, timeout);
      for (const [i, check] of pending.entries()) {
        check.resolve(Array.isArray(replies) ? replies[i] : undefined);
      }
    } catch (error) {
      if (pending.length > 1 && (hasCode(error, "too_large") || hasCode(error, "bad_request"))) {
        // Weir did nothing with the batch, so the halves are safe to send.
        const half = Math.ceil(pending.length / 2);
        await Promise.all([this.#send(pending.slice(0, half), deadline), this.#send(pending.slice(half), deadline)]);
        return;
      }
      for (const check of pending) {
        check.reject(error);
      }
    }
  }
}
