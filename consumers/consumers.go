// Package consumers has the roles that read what the others report: [RunAudit] keeps the audit log,
// [RunAlerts] pages on-call, and [RunUsage] keeps the history of metered use. All need NATS with
// JetStream, and none needs Redis.
package consumers
