// The shapes of the API's replies. Only the type checker reads this file. Times are RFC 3339 strings.

/**
 * A role's last answer, and what has gone wrong since.
 * @template T
 * @typedef {{data?: T, at?: string, trouble?: "no_nats" | "no_role" | "failed", error?: string}} Reading
 */

/**
 * @typedef {object} State
 * @property {string} now
 * @property {Traffic} traffic
 * @property {Reading<Replica[]>} replicas
 * @property {Reading<Alerts>} alerts
 * @property {Reading<Webhooks>} webhooks
 * @property {Reading<Changes>} changes
 */

/** @typedef {{allowed: number, refused: number, degraded: number}} Counts */
/** @typedef {{name: string, total: Counts, rate: Counts, allowed: number[], refused: number[]}} Service */
/** @typedef {{until?: string, step_ms: number, services: Service[]}} Traffic */

/** @typedef {{kind: "redis" | "memory", up: boolean, since?: string, error?: string}} Store */
/** @typedef {{name: string, started: string, policy: string, store: Store, heard: string, silent?: boolean}} Replica */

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
 * @property {string} [silenced_until]
 */
/** @typedef {{principal: string, hits: number, rule: string, tenant?: string}} Principal */
/** @typedef {{tenant: string, rule: string, used: number, limit: number, share: number, average: number}} Budget */
/**
 * @typedef {object} Alerts
 * @property {Alert[]} firing
 * @property {number} firing_total
 * @property {{alert: string, subject?: string, until: string, by?: string}[]} silences
 * @property {Principal[]} principals
 * @property {number} principals_window_ms
 * @property {Budget[]} budgets
 * @property {boolean} [catching_up]
 */

/** @typedef {{pending: number, retrying: number, dead: number}} Held */
/** @typedef {Held & {queue: string, tenant?: string, rate: string, paused?: boolean, drain_ms: number, oldest?: string}} Bucket */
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
 */
/** @typedef {{buckets: Bucket[], total: Held, omitted: number, letters: Letter[]}} Webhooks */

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
 * @property {string} since
 * @property {string} [until]
 */
/** @typedef {{changes: Change[], cut?: string[]}} Changes */

/** @typedef {Record<string, string[]>} Conditions */
/**
 * @typedef {object} Rule
 * @property {string} name
 * @property {Conditions} [match]
 * @property {Conditions} [unless]
 * @property {Conditions} [require]
 * @property {string[]} per
 * @property {string} [limit]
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
/**
 * @typedef {object} Policy
 * @property {string} timezone
 * @property {Record<string, {multiplier: number, only?: string[]}>} tiers
 * @property {Record<string, {tier?: string, limits?: Record<string, string>}>} [tenants]
 * @property {{name: string, match: Conditions}[]} [bypass]
 * @property {Rule[]} rules
 * @property {{queues: Record<string, {rate: string, per: string[]}>}} outbound
 * @property {Record<string, {disabled?: boolean, above?: string, for?: string}>} alerts
 */

/** @typedef {{rule: string, allowed: boolean, limit: number, remaining: number}} Gate */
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
/** @typedef {{rule: string, applies: boolean, limit?: string, per: string[], unit?: string, shadow?: boolean, why?: string}} RulePart */
/** @typedef {{tier: string, bypass?: string, rules: RulePart[], decision?: Decision}} Explained */

export {};
