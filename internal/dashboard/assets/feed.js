// Keeps asking, and knows how old the last answer is.

import { causeOf } from "./api.js";

/** A hidden tab asks only to keep its title true. */
const HIDDEN_EVERY_MS = 30_000;

/** @template T */
export class Feed {
  /** The last answer. @type {T | undefined} */
  value;
  /** When it came, by the browser's clock, which goes on while the machine sleeps. */
  received = Date.now();
  /** Why the last request failed, if it did. */
  failure = "";

  #ask;
  #every;
  #changed;
  #round = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;

  /**
   * @param {() => Promise<T>} ask
   * @param {number} every Milliseconds from the start of one request to the next.
   * @param {() => void} changed
   */
  constructor(ask, every, changed) {
    this.#ask = ask;
    this.#every = every;
    this.#changed = changed;
    document.addEventListener("visibilitychange", () => this.refresh());
    this.refresh();
  }

  /** Asks at once. An answer that is still on its way is dropped. */
  async refresh() {
    clearTimeout(this.#timer);
    const round = ++this.#round;
    const started = performance.now();
    const [result] = await Promise.allSettled([this.#ask()]);
    if (round !== this.#round) return;
    if (result.status === "fulfilled") {
      this.value = result.value;
      this.received = Date.now();
      this.failure = "";
    } else {
      this.failure = causeOf(result.reason);
    }
    const every = document.hidden ? HIDDEN_EVERY_MS : this.#every;
    this.#timer = setTimeout(() => this.refresh(), every - (performance.now() - started));
    this.#changed();
  }
}
