import { type Connection, exchange, hasCode } from "./wire.js";

const maxBatch = 1000;

interface Call {
  json: string;
  resolve(reply: unknown): void;
  reject(error: unknown): void;
}

/** Lets the checks of one turn of the event loop share a message. */
export class Batcher {
  #waiting: Call[] = [];

  constructor(
    private readonly nc: Connection,
    private readonly timeoutMs: number,
  ) {}

  /** Resolves to the check's reply, which may be an error object. */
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

  async #send(calls: Call[], deadline: number): Promise<void> {
    const timeout = Math.max(1, Math.ceil(deadline - performance.now()));
    const checks = calls.map((call) => call.json).join(",");
    try {
      const replies =
        calls.length === 1
          ? [await exchange(this.nc, "check", checks, timeout)]
          : await exchange(this.nc, "batch", `[${checks}]`, timeout);
      for (const [i, call] of calls.entries()) {
        call.resolve(Array.isArray(replies) ? replies[i] : undefined);
      }
    } catch (error) {
      if (calls.length > 1 && hasCode(error, "too_large")) {
        // Nothing was charged, so the halves are safe to send.
        const half = Math.ceil(calls.length / 2);
        await Promise.all([this.#send(calls.slice(0, half), deadline), this.#send(calls.slice(half), deadline)]);
        return;
      }
      for (const call of calls) {
        call.reject(error);
      }
    }
  }
}
