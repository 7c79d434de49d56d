export { type Reservation, Weir, type WeirOptions } from "./client.js";
export type { Lease } from "./lease.js";
export type { Broadcast, Check, Decision, Gate, Id, Reason, RuleSummary, RuleUsage, Usage } from "./messages.js";
export type { WaitOptions } from "./wait.js";
export { type Connection, type ErrorCode, WeirError } from "./wire.js";
