import type { Connection } from "./wire.js";

const intervalMs = 1000;
/** So many latencies are kept for one report. Past that they are a random sample of its calls. */
const maxSamples = 1024;
const maxServices = 100;

interface Calls {
  count: number;
  failed: number;
  latenciesMs: number[];
}

/** Sums up the calls that services have served, and publishes a report for each once a second. */
export class LoadCollector {
  readonly #byService = new Map<string, Calls>();

  constructor(private readonly nc: Connection) {}

  add(service: string, tookMs: number, failed: boolean): void {
    if (!this.nc.publish) {
      throw new TypeError("reportCall: the NATS connection has no publish method");
    }
    if (!service || !Number.isFinite(tookMs) || tookMs < 0) {
      throw new RangeError("reportCall: needs a service's name, and a time of zero or more milliseconds");
    }
    if (this.#byService.size === 0) {
      setTimeout(() => this.#flush(), intervalMs).unref(); // A report must not keep the process alive.
    }
    const calls = this.#byService.get(service) ?? { count: 0, failed: 0, latenciesMs: [] };
    if (this.#byService.size < maxServices) {
      this.#byService.set(service, calls);
    }
    const at = calls.count < maxSamples ? calls.count : Math.floor(Math.random() * (calls.count + 1));
    if (at < maxSamples) {
      calls.latenciesMs[at] = tookMs;
    }
    calls.count++;
    calls.failed += failed ? 1 : 0;
  }

  #flush(): void {
    for (const [service, { count, failed, latenciesMs }] of this.#byService) {
      latenciesMs.sort((a, b) => a - b);
      const percentile90 = latenciesMs[Math.floor((latenciesMs.length * 9 - 1) / 10)];
      const report = JSON.stringify({ service, calls: count, failed, latency_ms: percentile90 });
      try {
        this.nc.publish?.("ratelimit.v1.load", new TextEncoder().encode(report));
      } catch {
        // The connection is closed, and an error thrown from a timer would end the process.
      }
    }
    this.#byService.clear();
  }
}
