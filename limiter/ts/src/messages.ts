/** An id may be a string or an integer. */
export type Id = string | number;

/** Asks whether a call may go ahead. The fields are named as they are on the wire. */
export interface Check {
  resource: string;
  service?: string | undefined;
  operation?: string | undefined;
  user?: Id | undefined;
  /** A stable id, never the secret. */
  token?: Id | undefined;
  /** A stable id, never the secret. */
  api_key?: Id | undefined;
  tenant?: Id | undefined;
  node?: Id | undefined;
  ip?: string | undefined;
  /** A login name or e-mail, trimmed and compared without case. */
  account?: Id | undefined;
  scopes?: readonly string[] | undefined;
  attrs?: Record<string, string> | undefined;
  /** The caller's own tier. Without it the tenant's applies. */
  tier?: string | undefined;
  /** An AI agent's purpose: up to 64 of A-Z a-z 0-9 _ . - */
  intent?: string | undefined;
  /** How many requests this counts as. The default is 1. */
  cost?: number | undefined;
  /** Amounts of other things, such as tokens. 0 asks whether any is left. */
  units?: Record<string, number> | undefined;
  /** Makes the check safe to send again. Make one per attempt; never take it from an end user. */
  id?: Id | undefined;
  /** Marks a further check of one call. It needs an id. */
  stage?: "opening" | "step" | "turn" | undefined;
  /** Adds `headers` to the decision. */
  headers?: boolean | undefined;
  /** Adds `gates` to the decision, and `about` to a refusal. */
  detail?: boolean | undefined;
  /** Adds `pace` to the decision. */
  pace?: boolean | undefined;
  /** The caller has waited after a refusal, so another is no new hit. */
  retry?: boolean | undefined;
}

export type Reason =
  | "limited"
  | "blocked"
  | "forbidden"
  | "invalid_key"
  | "not_in_plan"
  | "over_capacity"
  | "store_unavailable"
  | "overloaded";

/** Answers a check. `rule`, `limit`, `remaining` and `reset` are absent when no rule counted it. */
export interface Decision {
  allowed: boolean;
  reason?: Reason;
  rule?: string;
  resource: string;
  limit?: number;
  remaining?: number;
  /** Unix seconds. */
  reset?: number;
  /** With no other traffic the same check passes then, and not earlier. */
  retry_after_ms?: number;
  /** From a leaky bucket or a rule with a wait: go ahead after this wait. */
  delay_ms?: number;
  /** Set under a rule with a wait. Settling the check with this as its id, and a cost of 0, gives the turn back. */
  turn?: string;
  /** How far apart such calls can go for ever. `counter` is the same for the calls that share the pace. */
  pace?: { counter: string; gap_us: number };
  lease_ttl_ms?: number;
  recipients?: number;
  duplicate?: boolean;
  /** Decided without the store, or by this client without Weir. */
  degraded?: boolean;
  /** `limit` is lower than usual, because a service reports that it is slow or failing. */
  adapted?: boolean;
  action?: string;
  /** Why the call is forbidden, if its model has no price. */
  message?: string;
  bypass?: string;
  shadow?: string[];
  headers?: Record<string, string>;
  gates?: Gate[];
  /** Describes `rule`. It is set on a refusal, if the check asked for `detail`. */
  about?: RuleSummary;
  /** Set if the check asked for `headers` or `detail`, and its `api_key` is one that Weir issued. */
  key?: { id: string; tenant?: string; user?: string };
}

/** Says what a rule counts, so that a refusal can be explained to whoever made the call. */
export interface RuleSummary {
  /** What the rule counts, such as "tokens". It is absent for a rule that counts calls. */
  unit?: string;
  /** The limit's window in words, such as "day" or "15 minutes". */
  period?: string;
  /** The fields that the rule keeps a separate count for. */
  per?: string[];
  /** The rule's conditions on resource, service and operation, in words. */
  covers?: string;
  /** What a forbidden check lacks: a field's name, such as "intent", or "the scope NAME". */
  requires?: string;
}

/** One rule's view of a check. */
export interface Gate {
  rule: string;
  /** What the rule counts. It is absent for a rule that counts calls. */
  unit?: string;
  allowed: boolean;
  limit: number;
  remaining: number;
  reset: number;
  /** What the rule's counter holds. A limiter of the first release leaves it out. */
  used?: number;
  /** How many calls, or units, were waiting for their turns before this check. */
  waiting?: number;
  /** The rule only counts for this caller. `limit` and `remaining` are then 0. */
  unlimited?: boolean;
  /** `limit` is lower than usual. */
  adapted?: boolean;
}

/** How much of one rule's limit a caller has used. */
export interface RuleUsage {
  rule: string;
  /** What the rule counts, such as "tokens". It is absent for a rule that counts calls. */
  unit?: string;
  /** Includes any grants. It and `remaining` are absent if the caller's plan is unlimited. */
  limit?: number;
  /** Can be past the limit, after a settlement or a change of plan. */
  used: number;
  remaining?: number;
  /** Unix seconds. It is absent for a limit on leases, and for a rule that is not in the plan. */
  reset?: number;
  /** Under a rule with a wait: how many calls, or units, are waiting, and how long one more would. */
  waiting?: number;
  next_turn_ms?: number;
  /** The share of the usual limit that is in force, while a service is slow or failing. */
  factor?: number;
  /** The part of `limit` that grants have added. */
  granted?: number;
  /** How much the plan's price includes. Use past that is overage. */
  included?: number;
  not_in_plan?: boolean;
  /** The rule is only being tried out, and refuses nothing. */
  shadow?: boolean;
}

/** What a call really took. An amount that is left out stays as it was charged. */
export interface Usage {
  cost?: number | undefined;
  /** Only units that were reserved. Reserving 0 is enough, and any tokens serve for every kind and for `microusd`. */
  units?: Record<string, number> | undefined;
}

/** One message to many recipients, charged once to its publisher. */
export interface Broadcast {
  /** Needs a tenant. The resource defaults to broadcast.send. */
  check: Partial<Check>;
  recipients: readonly Id[];
  payload: unknown;
}
