// The shapes of the API's replies. Only the type checker reads this file. Times are RFC 3339 strings.

/**
 * A role's last answer, and what has gone wrong since.
 * @template T
 * @typedef {{data?: T, at?: string, trouble?: "no_nats" | "no_role" | "not_allowed" | "failed", error?: string}} Answer
 */

/**
 * @typedef {object} State
 * @property {string} now
 * @property {string} [nats_flag]
 * @property {Finding} headline
 * @property {Problem[]} problems
 * @property {Finding} store
 * @property {Offer[]} [first_checks]
 * @property {Record<string, {title: string, advice: string}>} absences
 * @property {Record<string, string>} [key_names]
 * @property {Answer<UsageHistory>} [spend]
 * @property {Traffic} traffic
 * @property {Answer<Roster>} roster
 * @property {Answer<Gateway[]>} gateways
 * @property {Answer<Cooldowns>} cooldowns
 * @property {Answer<Replica[]>} replicas
 * @property {Answer<Alerts>} alerts
 * @property {Answer<Webhooks>} webhooks
 * @property {Answer<Changes>} changes
 */

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */
/** @typedef {{tone: Tone, label: string, text?: string}} Finding */
/** @typedef {{text: string, command: string}} Offer */
/** @typedef {{process: string, policy: string, others?: string[]}} Source */

/** @typedef {{allowed: number, refused: number, degraded: number}} Decisions */
/** @typedef {{name: string, total: Decisions, rate: Decisions, allowed: number[], refused: number[]}} Service */
/** @typedef {{since?: string, until?: string, step_ms: number, services: Service[], gaps?: {process: string, from: string}[]}} Traffic */

/** @typedef {{kind: "redis" | "memory", up: boolean, since?: string, error?: string}} Store */
/** @typedef {{name: string, service: string, rules: string[], factor: number, since?: string, cause?: string}} Adaptation */
/** @typedef {{process: string, started: string, policy: string, store: Store, heard: string, silent?: boolean, adaptive?: Adaptation[], waiting?: Waiter[]}} Replica */
/** @typedef {{principal?: string, ip?: string, tenant?: string, resource?: string, turn: string}} Waiter */

/** @typedef {"running" | "silent" | "stopped"} RoleState */
/** @typedef {{role: string, replica: string, process: string, started: string, last_heard: string, state: RoleState, problem?: string}} RoleReplica */
/** @typedef {{replicas: RoleReplica[]}} Roster */

/** @typedef {{url: string, answered?: string, failed?: string, unanswered?: number, failures: number, server_errors: number, streams: number}} Upstream */
/**
 * @typedef {object} Gateway
 * @property {string} replica
 * @property {string} started
 * @property {Record<string, string>} addresses
 * @property {Record<string, Record<string, number>>} requests
 * @property {number} unanswered
 * @property {Upstream} [upstream]
 * @property {{source: string, up: boolean, error?: string, keys: number}} [key_set]
 */

/** @typedef {{counter: string, rule: string, tenant?: string, principal?: string, ip?: string, step: number, until: string, shadow?: boolean}} Cooldown */
/** @typedef {{cooldowns: Cooldown[], total: number}} Cooldowns */

/** @typedef {"low" | "medium" | "high" | "critical"} Severity */
/** @typedef {{name: string, subject?: string, severity: Severity, title: string, text: string, command?: string, about?: string[], since?: string, firing?: boolean, silenced_until?: string, dealt_with?: string}} Problem */
/** @typedef {{principal: string, hits: number, rule: string, tenant?: string}} Principal */
/** @typedef {{tenant: string, rule: string, unit?: string, used: number, limit: number, share: number, average: number}} Budget */
/**
 * @typedef {object} Alerts
 * @property {{alert: string, subject?: string, until: string, by?: string, reason?: string}[]} silences
 * @property {Principal[]} principals
 * @property {number} principals_window_ms
 * @property {Budget[]} budgets
 */

/** @typedef {{pending: number, retrying: number, dead: number}} Counts */
/** @typedef {{webhooks: number, urls: number, host: string, error: string, retry_after?: boolean, until: string}} Parking */
/** @typedef {Counts & {queue: string, tenant?: string, rate: string, paused?: boolean, ahead?: number, drain_ms: number, drain_at_least?: boolean, parked?: Parking, oldest?: string}} Bucket */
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
/** @typedef {{buckets: Bucket[], total: Counts, omitted: number, letters?: Letter[], replay?: string}} Queues */
/** @typedef {Queues & {problems?: {paused?: BucketProblem, parked?: BucketProblem, dead?: BucketProblem}}} Webhooks */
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
/** @typedef {{tenant: string, status?: WebhookStatus, message?: string, backlog?: Bucket, redeliver?: string}} FoundWebhook */
/** @typedef {{webhooks: FoundWebhook[], others?: string[], omitted?: number}} WebhookStatuses */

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
 * @property {string} [wait]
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
 * @property {Source} [source]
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
 * @property {string} [message]
 * @property {Gate[]} [gates]
 */
/** @typedef {{rule: string, applies: boolean, limit?: string, per: string[], unit?: string, shadow?: boolean, why?: string, note?: string}} RuleExplanation */
/** @typedef {{source?: Source, tier: string, bypass?: string, rules: RuleExplanation[], decision: Decision, blocks?: Change[]}} Explained */

/** @typedef {{rule: string, unit?: string, limit?: number, used: number, remaining?: number, reset?: number, granted?: number, included?: number, not_in_plan?: boolean, shadow?: boolean, waiting?: number, next_turn_ms?: number, algorithm: string, per: string[], note?: string}} Use */
/** @typedef {{resource?: string, tenant?: string, token?: string, api_key?: string, cost?: number, scopes?: string[], attrs?: Record<string, string>}} Check */
/** @typedef {{at: string, was_refused?: boolean, check: Check, lease?: boolean, principal?: string, explained?: Explained, unjudged?: string, offers?: Offer[]}} Call */
/** @typedef {{calls: Call[], total: number, usage?: Use[], usage_error?: string, tier?: string, cycle_day?: number}} Calls */
/** @typedef {{id: string, name?: string, start?: string, tenant?: string, user?: string, tier?: string, expires?: string, revoked?: string}} Key */
/** @typedef {{rule: string, model: string, used: number}} Spend */
/** @typedef {{days: string[], rules: {rule: string, unit?: string, used: number[]}[], spend?: Spend[]}} UsageHistory */
/** @typedef {{name: string, count: number, latest: string, resource?: string}} HitTotal */
/** @typedef {{window_ms: number, at_least?: boolean, rules: HitTotal[], principals: HitTotal[]}} Hits */
/**
 * @typedef {object} SubjectPage
 * @property {"tenant" | "user" | "fingerprint" | "address" | "webhook"} kind
 * @property {string} name
 * @property {Finding[]} [findings]
 * @property {Plan} [plan]
 * @property {Problem[]} [problems]
 * @property {Answer<Calls>} [calls]
 * @property {Answer<Change[]>} [changes]
 * @property {Answer<Cooldowns>} [cooldowns]
 * @property {Answer<{keys: Key[], next?: string}>} [keys]
 * @property {Answer<UsageHistory>} [usage_history]
 * @property {Answer<Hits>} [hits]
 * @property {Answer<Queues>} [webhooks]
 * @property {Answer<WebhookStatuses>} [statuses]
 */
/** @typedef {{search: string, pages: SubjectPage[], searching?: boolean, unsearched?: string[]}} SearchResult */

export {};
