// Repeats a request, and remembers its last answer and when that came.

import { causeOf } from "./api.js";

/** A hidden tab asks less often, because only the count of problems in its title can be seen. */
const HIDDEN_INTERVAL_MS = 30_000;

/** @template T */
export class Poller {
  /** The last answer. @type {T | undefined} */
  value;
  /** When it came, by the browser's clock, which goes on while the machine sleeps. */
  received = Date.now();
  /** Why the last request failed, if it did. */
  failure = "";

  #ask;
  #intervalMs;
  #onChange;
  #requestCount = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;

  /**
   * @param {() => Promise<T>} ask
   * @param {number} intervalMs The time from the start of one request to the next.
   * @param {() => void} onChange
   */
  constructor(ask, intervalMs, onChange) {
    this.#ask = ask;
    this.#intervalMs = intervalMs;
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.refresh());
    this.refresh();
  }

  /** Forgets the last answer, because the question has changed, and asks at once. */
  restart() {
    this.value = undefined;
    this.failure = "";
    this.refresh();
  }

  /** Asks at once. An answer that is still on its way is dropped. */
  async refresh() {
    clearTimeout(this.#timer);
    const request = ++this.#requestCount;
    const started = performance.now();
    const [result] = await Promise.allSettled([this.#ask()]);
    if (request !== this.#requestCount) return;
    if (result.status === "fulfilled") {
      this.value = result.value;
      this.received = Date.now();
      this.failure = "";
    } else {
      this.failure = causeOf(result.reason);
    }
    const interval = document.hidden ? HIDDEN_INTERVAL_MS : this.#intervalMs;
    this.#timer = setTimeout(() => this.refresh(), interval - (performance.now() - started));
    this.#onChange();
  }
}
