// Waits for a call's turn, as Wait does in the Go client.
import { setTimeout as sleep } from "node:timers/promises";
import type { Check, Decision } from "./messages.js";

export interface WaitOptions {
  /** Ends the wait, which then throws the signal's reason. A turn that was taken is given back. */
  signal?: AbortSignal | undefined;
}

/** What waiting needs of the client. */
export interface Asker {
  readonly timeoutMs: number;
  check(check: Check): Promise<Decision>;
  /** Decides as when Weir cannot be reached. */
  decideAlone(check: Check): Promise<Decision>;
  /** Settles a check as nothing. It never throws. */
  giveBack(check: Check): Promise<void>;
}

/** Only the first in a line asks Weir. The other fields are what it has learnt for those behind. */
class Line {
  /** Each wakes its caller. They are in order of arrival. */
  readonly places = new Set<() => void>();
  /** How many callers may ask without waiting for the answer to the one before. */
  spare = 0;
  /** The line is waiting for its limit, so a further refusal is no new hit. */
  refused = false;
  /** A caller has used up its attempts, so the others try only once. */
  hopeless = false;
  /** Until then Weir is not asked, since a time-out for each caller in turn would be slower than any pace. */
  silentUntil = 0;

  constructor(readonly name: string) {}
}

interface Pace {
  readonly counter: string;
  gapMs: number;
  /** The average between this client's turns while it had a backlog. It is longer if others share the rule. */
  spacingMs: number;
  spacings: number;
  /** When the latest call was let go. */
  last: number;
}

const maxAttempts = 6;
const maxBackoffMs = 60_000;
const maxTimerMs = 2 ** 31 - 1;
/** Bounds each map of what is known about callers. A full one is emptied, and learnt again. */
const maxRemembered = 4096;
/** Spaces the calls of which nothing was known when Weir went away. */
const unknownGapMs = 100;
/** A client's share of a rule is judged from about its last 50 turns, and is taken to be at least 1/16. */
const [spacingMemory, leastSpacings, mostSharers] = [50, 5, 16];
const waitingCannotHelp = new Set(["forbidden", "invalid_key", "not_in_plan", "over_capacity"]);

/** Holds what one client's waiting callers share: their lines, and the paces that they have learnt. */
export class WaitingRoom {
  readonly lines = new Map<string, Line>();
  /** A caller's line is its own until it is refused, and then that of the counter which refused it. */
  readonly refusedBy = new Map<string, string>();
  /** By counter, by caller and by resource. The last serves a caller who is new. */
  readonly #paces = new Map<string, Pace>();

  constructor(readonly asker: Asker) {}

  /** The check must have an id. */
  wait(check: Check, { signal }: WaitOptions): Promise<Decision> {
    return new Waiter(this, check, signal).run();
  }

  /** Says how long an admitted call waits. It is not booked if nothing has counted it and that is far ahead. */
  book(caller: string, admitted: Decision): { waitMs: number; counter: string; booked: boolean } {
    const pace = this.#learn(caller, admitted);
    const { counter } = pace;
    const now = performance.now();
    let waitMs = admitted.delay_ms ?? 0;
    if (admitted.degraded) {
      const shared = pace.spacings >= leastSpacings ? Math.min(pace.spacingMs, mostSharers * pace.gapMs) : 0;
      waitMs = Math.max(waitMs, pace.last + Math.max(pace.gapMs, shared) - now);
      if (!admitted.pace && waitMs > Math.min(Math.max(1000, this.asker.timeoutMs), 5000)) {
        return { waitMs, counter, booked: false };
      }
    } else if (waitMs > 0 && now - pace.last <= waitMs) {
      pace.spacings = Math.min(pace.spacings + 1, spacingMemory);
      pace.spacingMs += (now + waitMs - pace.last - pace.spacingMs) / pace.spacings;
    } else {
      [pace.spacingMs, pace.spacings] = [0, 0];
    }
    pace.last = now + waitMs;
    return { waitMs, counter, booked: true };
  }

  /** Returns the pace of a decision, or the best that is known if it has none. */
  #learn(caller: string, { pace, degraded, resource }: Decision): Pace {
    const known = this.#paces;
    const forResource = `resource ${resource.toLowerCase()}`;
    if (pace) {
      const learnt = known.get(pace.counter) ?? remember(known, pace.counter, newPace(pace.counter, 0));
      learnt.gapMs = pace.gap_us / 1000;
      return remember(known, caller, remember(known, forResource, learnt));
    }
    if (!degraded) {
      return remember(known, caller, newPace(caller, 0)); // No rule limits it.
    }
    const last = known.get(caller) ?? known.get(forResource);
    return last ?? remember(known, forResource, newPace(forResource, unknownGapMs));
  }
}

function newPace(counter: string, gapMs: number): Pace {
  return { counter, gapMs, spacingMs: 0, spacings: 0, last: Number.NEGATIVE_INFINITY };
}

function remember<V>(known: Map<string, V>, key: string, value: V): V {
  if (known.size >= maxRemembered && !known.has(key)) {
    known.clear();
  }
  known.set(key, value);
  return value;
}

/** One call of `wait`. */
class Waiter {
  /** The same for the checks that differ only in their amounts. */
  readonly #caller: string;
  /** The last line that it joined. It has no place once it has left that. */
  #line = new Line("");
  #place: (() => void) | undefined;
  #retry = false;
  #attempts = 0;

  constructor(
    private readonly room: WaitingRoom,
    private readonly check: Check,
    private readonly signal: AbortSignal | undefined,
  ) {
    const { id: _id, cost: _cost, units: _units, ...identity } = check;
    this.#caller = JSON.stringify(identity);
  }

  async run(): Promise<Decision> {
    const { lines, refusedBy } = this.room;
    const counter = refusedBy.get(this.#caller) ?? "";
    try {
      await this.#join(!lines.has(this.#caller) && lines.has(counter) ? counter : this.#caller);
      for (;;) {
        const decision = await this.#ask();
        if (await (decision.allowed ? this.#goAhead(decision) : this.#sitOut(decision))) {
          const { pace: _pace, ...brief } = decision;
          return this.check.pace ? decision : brief;
        }
      }
    } finally {
      this.#leave();
    }
  }

  /** Sends the check. If the limit is far from spent, it lets the next in line ask at the same time. */
  async #ask(): Promise<Decision> {
    const { asker } = this.room;
    const [line, asked] = [this.#line, performance.now()];
    if (line.spare > 0) {
      line.spare--;
      this.#leave();
    }
    if (asked < line.silentUntil) {
      return asker.decideAlone(this.check);
    }
    const decision = await asker.check({ ...this.check, pace: true, retry: this.#retry || line.refused });
    line.spare = spareCalls(this.check, decision);
    line.refused &&= line.spare === 0;
    line.hopeless &&= !decision.allowed;
    if (decision.degraded && performance.now() - asked >= asker.timeoutMs / 2) {
      line.silentUntil = performance.now() + asker.timeoutMs;
    }
    return decision;
  }

  /** Sleeps until an admitted call is to be made. Returns false if it has to ask again. */
  async #goAhead(admitted: Decision): Promise<boolean> {
    const { waitMs, counter, booked } = this.room.book(this.#caller, admitted);
    if (!booked) {
      await this.#sleepInLine(counter, 500);
      return false;
    }
    this.#leave();
    try {
      await this.#sleep(waitMs);
    } catch (error) {
      await this.room.asker.giveBack(this.check);
      throw error;
    }
    return true;
  }

  /** Waits after a refusal. Returns true if the caller is to get that refusal. */
  async #sitOut({ reason = "limited", action, retry_after_ms: exactMs = 0, pace }: Decision): Promise<boolean> {
    if (action || waitingCannotHelp.has(reason)) {
      return true;
    }
    let waitMs = exactMs;
    if (exactMs === 0 || reason === "overloaded" || reason === "store_unavailable") {
      waitMs = Math.max(exactMs, Math.min(1000 * 2 ** this.#attempts * (1 + Math.random() / 2), maxBackoffMs));
      this.#line.hopeless ||= ++this.#attempts === maxAttempts;
      if (this.#line.hopeless) {
        return true;
      }
    }
    [this.#retry, this.#line.refused] = [true, true];
    await this.#sleepInLine(pace ? remember(this.room.refusedBy, this.#caller, pace.counter) : this.#line.name, waitMs);
    return false;
  }

  /** Sleeps at the head of the named line. If others are ahead there, it waits for them instead. */
  async #sleepInLine(name: string, waitMs: number): Promise<void> {
    if ((!this.#place || this.#line.name !== name) && (await this.#join(name)).queued) {
      return;
    }
    [this.#line.refused, this.#line.spare] = [true, 0];
    await this.#sleep(Math.min(waitMs, maxTimerMs));
  }

  async #sleep(ms: number): Promise<void> {
    if (ms > 0) {
      await sleep(Math.ceil(ms), undefined, { signal: this.signal }).catch(() => {}); // Only the signal fails it.
    }
    this.signal?.throwIfAborted();
  }

  /** Returns when the waiter is first in the named line. */
  async #join(name: string): Promise<{ queued: boolean }> {
    this.signal?.throwIfAborted();
    this.#leave();
    const line = this.room.lines.get(name) ?? new Line(name);
    const queued = line.places.size > 0;
    let wake = (): void => {};
    const woken = new Promise<void>((resolve) => {
      wake = resolve;
    });
    this.room.lines.set(name, line);
    line.places.add(wake);
    [this.#line, this.#place] = [line, wake];
    if (queued) {
      this.signal?.addEventListener("abort", wake);
      await woken;
      this.signal?.removeEventListener("abort", wake);
      this.signal?.throwIfAborted();
    }
    return { queued };
  }

  #leave(): void {
    const { places, name } = this.#line;
    if (this.#place && places.delete(this.#place)) {
      const [first] = places;
      if (first) {
        first(); // This does nothing if it was first already.
      } else {
        this.room.lines.delete(name);
      }
    }
    this.#place = undefined;
  }
}

/**
 * Says how many calls may ask at once after a decision. Asking one at a time keeps them in order, but allows only
 * one for each round trip.
 */
function spareCalls(check: Check, { allowed, degraded, pace, turn, delay_ms, remaining = 0 }: Decision): number {
  const [plenty, shortGapUs] = [1000, 5000];
  if (!allowed || degraded) {
    return 0;
  }
  if (!pace || (turn && pace.gap_us < shortGapUs)) {
    return plenty;
  }
  const amount = Object.values(check.units ?? {}).reduce((sum, units) => sum + units, check.cost || 1);
  return turn || delay_ms ? 0 : Math.min(plenty, Math.floor(remaining / amount / 100));
}
