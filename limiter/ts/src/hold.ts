// Holds a server's request until its turn, as Hold does in the Go client.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Check, Decision } from "./messages.js";
import type { Asker } from "./wait.js";

/** A process holds at most `maxHeld` calls, of which one tenant or principal that is alone may have `maxHeldForOne`. */
const [maxHeld, maxHeldForOne] = [20_000, 16_000];
/** A call that wakes this much after its turn has missed it. */
const maxLateMs = 250;

/** These are shared by all clients, since what they bound is the memory of the process. */
const heldByOwner = new Map<string, number>();
let heldInAll = 0;

/** The less room is free, the less one owner may hold, so those who hold the most are refused first. */
function hasRoom(owner: string): boolean {
  return (heldByOwner.get(owner) ?? 0) * (maxHeld - maxHeldForOne) < maxHeldForOne * (maxHeld - heldInAll);
}

function count(owner: string, change: number): void {
  const held = (heldByOwner.get(owner) ?? 0) + change;
  heldInAll += change;
  if (held > 0) {
    heldByOwner.set(owner, held);
  } else {
    heldByOwner.delete(owner);
  }
}

export async function hold(asker: Asker, check: Check, decision: Decision, signal?: AbortSignal): Promise<Decision> {
  const { delay_ms, turn, ...rest } = decision;
  if (!decision.allowed || !delay_ms) {
    return decision;
  }
  const refuse = async ({ reason = "overloaded", retry_after_ms = 1000 }: Partial<Decision>): Promise<Decision> => {
    await giveUp(asker, check, turn);
    const headers = rest.headers && {
      ...rest.headers,
      "X-RateLimit-Remaining": "0",
      "Retry-After": String(Math.ceil(retry_after_ms / 1000)),
    };
    return { ...rest, allowed: false, reason, retry_after_ms, remaining: 0, ...(headers && { headers }) };
  };
  const owner = String(decision.key?.tenant || check.tenant || check.api_key || check.user || check.token || "");
  if (!hasRoom(owner)) {
    return refuse({});
  }
  count(owner, 1);
  try {
    const due = performance.now() + delay_ms;
    await sleep(delay_ms, undefined, { signal });
    const again = turn && performance.now() - due > maxLateMs ? await takeNewTurn(asker, check, signal) : decision;
    return again.allowed ? decision : await refuse(again);
  } catch (error) {
    await giveUp(asker, check, turn);
    throw error;
  } finally {
    count(owner, -1);
  }
}

/** Keeps the calls whose turns passed while the process stood still from leaving all at once. */
async function takeNewTurn(asker: Asker, check: Check, signal?: AbortSignal): Promise<Decision> {
  const again: Check = { ...check, id: randomUUID(), stage: "turn" };
  const decision = await asker.check(again);
  try {
    await sleep(decision.delay_ms ?? 0, undefined, { signal });
  } catch (error) {
    await giveUp(asker, again, decision.turn);
    throw error;
  }
  return decision;
}

async function giveUp(asker: Asker, check: Check, turn: string | undefined): Promise<void> {
  if (turn) {
    await asker.giveBack({ ...check, id: turn });
  }
}
