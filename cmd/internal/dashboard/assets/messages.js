// The shapes of the API's replies. Only the type checker reads this file. Times are RFC 3339 strings.

/**
 * A role's last answer, and what has gone wrong since.
 * @template T
 * @typedef {{data?: T, at?: string, trouble?: "no_nats" | "no_role" | "not_allowed" | "failed", error?: string}} Answer
 */

/**
 * @typedef {object} State
 * @property {string} now
 * @property {string} [command_nats]
 * @property {Traffic} traffic
 * @property {Answer<Roster>} roster
 * @property {Answer<Gateway[]>} gateways
 * @property {Answer<Cooldowns>} cooldowns
 * @property {Answer<Replica[]>} replicas
 * @property {Answer<Alerts>} alerts
 * @property {Answer<Webhooks>} webhooks
 * @property {Answer<Changes>} changes
 */

/** @typedef {{allowed: number, refused: number, degraded: number}} Counts */
/** @typedef {{name: string, total: Counts, rate: Counts, allowed: number[], refused: number[]}} Service */
/** @typedef {{since?: string, until?: string, step_ms: number, services: Service[]}} Traffic */

/** @typedef {{kind: "redis" | "memory", up: boolean, since?: string, error?: string}} Store */
/** @typedef {{name: string, service: string, rules: string[], factor: number, since?: string, cause?: string}} Adaptation */
/** @typedef {{name: string, started: string, policy: string, store: Store, heard: string, silent?: boolean, adaptive?: Adaptation[]}} Replica */

/** @typedef {"running" | "silent" | "stopped"} RoleState */
/** @typedef {{role: string, process: string, started: string, last_heard: string, state: RoleState, problem?: string}} RoleReplica */
/** @typedef {{process: string, roles: string[], roles_down: string[], state: RoleState, since: string, summary: string, dismiss: string}} MissingProcess */
/** @typedef {{replicas: RoleReplica[], problems: MissingProcess[], not_stored?: string}} Roster */

/**
 * @typedef {object} Gateway
 * @property {string} replica
 * @property {string} started
 * @property {Record<string, string>} addresses
 * @property {Record<string, Record<string, number>>} requests
 * @property {number} unanswered
 * @property {{url: string, up: boolean, error?: string, streams: number}} [upstream]
 * @property {{source: string, up: boolean, error?: string, keys: number}} [key_set]
 */

/** @typedef {{counter: string, rule: string, tenant?: string, principal?: string, ip?: string, step: number, until: string, shadow?: boolean}} Cooldown */
/** @typedef {{cooldowns: Cooldown[], total: number}} Cooldowns */

/** @typedef {"low" | "medium" | "high" | "critical"} Severity */
/**
 * @typedef {object} Alert
 * @property {string} alert
 * @property {Severity} severity
 * @property {string} subject
 * @property {string} summary
 * @property {string} since
 * @property {"silenced" | "grouped"} [held]
 * @property {string[]} [group]
 * @property {string} [tenant]
 * @property {number} [count]
 * @property {Change} [change] A live change that the alert's command would replace.
 * @property {string} [silenced_until]
 */
/** @typedef {{principal: string, hits: number, rule: string, tenant?: string}} Principal */
/** @typedef {{tenant: string, rule: string, used: number, limit: number, share: number, average: number}} Budget */
/**
 * @typedef {object} Alerts
 * @property {Alert[]} firing
 * @property {number} firing_total
 * @property {{alert: string, subject?: string, until: string, by?: string, reason?: string}[]} silences
 * @property {Principal[]} principals
 * @property {number} principals_window_ms
 * @property {Budget[]} budgets
 * @property {boolean} [catching_up]
 */

/** @typedef {{pending: number, retrying: number, dead: number}} Counts */
/** @typedef {{webhooks: number, urls: number, host: string, error: string, retry_after?: boolean, until: string}} Parking */
/** @typedef {Counts & {queue: string, tenant?: string, rate: string, paused?: boolean, drain_ms: number, drain_at_least?: boolean, parked?: Parking, oldest?: string}} Bucket */
/** @typedef {{count: number, buckets: Bucket[]}} BucketProblem */
/**
 * @typedef {object} Letter
 * @property {string} id
 * @property {string} tenant
 * @property {string} queue
 * @property {string} host
 * @property {string} died
 * @property {string} reason
 * @property {number} attempts
 * @property {string} [error]
 * @property {string} [response]
 */
/** @typedef {{buckets: Bucket[], total: Counts, omitted: number, letters?: Letter[]}} Queues */
/** @typedef {Queues & {problems?: {paused?: BucketProblem, parked?: BucketProblem, dead?: BucketProblem}, cleared?: string[]}} Webhooks */
/** @typedef {{time: string, ms: number, http_status?: number, error?: string, response?: string}} Attempt */
/**
 * @typedef {object} WebhookStatus
 * @property {"pending" | "retrying" | "delivered" | "dead" | "cancelled"} state
 * @property {Attempt[]} attempts
 * @property {string} queue
 * @property {string} host
 * @property {string} accepted
 * @property {string} [next_attempt]
 * @property {string} [reason]
 * @property {string} [priority]
 * @property {boolean} [history_incomplete]
 * @property {string} [last_error]
 */
/** @typedef {{webhooks: {tenant: string, status?: WebhookStatus, message?: string}[], others?: string[], omitted?: number}} WebhookStatuses */

/**
 * @typedef {object} Change
 * @property {"tier" | "limit" | "block"} kind
 * @property {string} [tenant]
 * @property {string} [tier]
 * @property {string} [rule]
 * @property {string} [limit]
 * @property {string} [ip]
 * @property {string} [user]
 * @property {string} [fingerprint]
 * @property {boolean} [anonymous]
 * @property {string} [by]
 * @property {string} [reason]
 * @property {number} [cycle_day]
 * @property {string} since
 * @property {string} [until]
 */
/** @typedef {{changes: Change[], total: number, cut?: string[]}} Changes */

/** @typedef {Record<string, string[]>} Conditions */
/**
 * @typedef {object} Rule
 * @property {string} name
 * @property {Conditions | Conditions[]} [match]
 * @property {Conditions | Conditions[]} [unless]
 * @property {Conditions} [require]
 * @property {string[]} per
 * @property {string | Record<string, string>} [limit] One limit, or one for each tier.
 * @property {Record<string, number>} [included]
 * @property {boolean} [meter]
 * @property {string[]} [notify]
 * @property {{after: number, for: string[]}} [cooldown]
 * @property {string} algorithm
 * @property {number} [burst]
 * @property {number} [queue]
 * @property {string} [ttl]
 * @property {string} [unit]
 * @property {string} [block]
 * @property {boolean} scale
 * @property {boolean} [shadow]
 * @property {string} [action]
 * @property {string} on_store_failure
 */
/** @typedef {{tier?: string, cycle_day?: number, limits?: Record<string, string>}} Plan */
/**
 * @typedef {object} Policy
 * @property {string} timezone
 * @property {Record<string, {multiplier: number, only?: string[]}>} tiers
 * @property {Record<string, Plan>} [tenants] Only the first few.
 * @property {number} tenant_count
 * @property {{name: string, service: string, rules: string[], floor: string}[]} [adaptive]
 * @property {{name: string, match: Conditions | Conditions[]}[]} [bypass]
 * @property {Rule[]} rules
 * @property {{queues: Record<string, {rate: string, per: string[]}>}} outbound
 * @property {Record<string, {disabled?: boolean, above?: string, for?: string}>} alerts
 */

/** @typedef {{rule: string, allowed: boolean, limit: number, remaining: number, unlimited?: boolean}} Gate */
/**
 * @typedef {object} Decision
 * @property {boolean} allowed
 * @property {string} [reason]
 * @property {string} [rule]
 * @property {number} [retry_after_ms]
 * @property {number} [delay_ms]
 * @property {boolean} [degraded]
 * @property {string} [action]
 * @property {Gate[]} [gates]
 */
/** @typedef {{rule: string, applies: boolean, limit?: string, per: string[], unit?: string, shadow?: boolean, why?: string, note?: string}} RuleExplanation */
/** @typedef {{at: string, tier: string, bypass?: string, rules: RuleExplanation[], decision?: Decision, blocks?: Change[]}} Explained */

/** @typedef {{rule: string, unit?: string, limit?: number, used: number, remaining?: number, reset?: number, granted?: number, included?: number, not_in_plan?: boolean, shadow?: boolean}} RuleUsage */
/** @typedef {{days: string[], rules: {rule: string, unit?: string, used: number[]}[]}} UsageHistory */
/** @typedef {{name: string, count: number, latest: string, resource?: string}} HitTotal */
/** @typedef {{window_ms: number, at_least?: boolean, rules: HitTotal[], principals: HitTotal[]}} Hits */
/**
 * @typedef {object} SubjectPage
 * @property {"tenant" | "user" | "fingerprint" | "address" | "webhook"} kind
 * @property {string} name
 * @property {boolean} [certain]
 * @property {boolean} known
 * @property {string} [tenant]
 * @property {Plan} [plan]
 * @property {Principal} [listed]
 * @property {Alert[]} [alerts]
 * @property {Answer<Change[]>} [changes]
 * @property {Answer<Cooldowns>} [cooldowns]
 * @property {Answer<{usage: RuleUsage[]}>} [usage]
 * @property {Answer<UsageHistory>} [usage_history]
 * @property {Answer<Hits>} [hits]
 * @property {Answer<Queues>} [webhooks]
 * @property {Answer<WebhookStatuses>} [statuses]
 */
/** @typedef {{now: string, name: string, pages: SubjectPage[], instead_of_key?: string}} SearchResult */

export {};
