// Package alerts decides when alerts fire and resolve, and publishes each change once.
//
// An alert has a name, such as token_hits, and fires separately for each subject, such as user:ada.
// A page is a change of an alert that is sent to on-call. A change that is silenced, or that is
// grouped with many others, is published but is held back from on-call.
//
// Any number of processes may run the role. One of them, the leader, holds the [leaderLease] and
// does this:
//
//  1. It reads the alert stream, which holds every change that any leader has published, to learn
//     what is firing now ([alertStream], [firingAlerts]).
//  2. It reads the recent events again, and then follows new ones. Each goes to a [detector], which
//     keeps the figures of one alert in memory. No count is stored, so a new leader rebuilds them.
//  3. Four times a second it runs a round. It asks each detector which subjects are past the
//     threshold, compares that with what is firing, and publishes the differences.
//
// An alert fires once because a subject that is already firing is no difference. That holds even
// while two processes both believe that they lead: each publish names the last message of the alert
// stream that its publisher has read, and NATS refuses it if there is a newer one. The loser then
// reads what it missed, and finds the alert firing. So the lease only saves work.
//
// Every process, leader or not, takes pages from the alert stream to the on-call targets (package
// oncall), and listens to the heartbeats of all roles (package roster).
package alerts
