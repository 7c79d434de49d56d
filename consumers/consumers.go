// Package consumers has no code of its own. Each package below it is a role that reads what the others
// report: audit keeps the audit log, alerts pages on-call, and usage keeps the history of metered use.
// None needs Redis. The tests here run them together with a limiter.
package consumers
