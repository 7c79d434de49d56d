package app

import (
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
)

// natsVersion is a server's major, minor and patch number. Every server meets the zero value.
type natsVersion [3]int

func (v natsVersion) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// newerThan says whether a server that reports this version is too old. A version that cannot be
// read is not held against the server.
func (v natsVersion) newerThan(reported string) bool {
	var server natsVersion
	_, err := fmt.Sscanf(reported, "%d.%d.%d", &server[0], &server[1], &server[2])
	return err == nil && slices.Compare(v[:], server[:]) > 0
}

// checkNATS returns an error if the role cannot work on a server of this version.
func (r roleSpec) checkNATS(version string) error {
	if r.oldestNATS.newerThan(version) {
		return fmt.Errorf("needs NATS %s or later, and the server is %s", r.oldestNATS, version)
	}
	return nil
}

// logOldNATS says so if the connected server is older than the role needs, or than is advised.
func (r roleSpec) logOldNATS(nc *nats.Conn, log *zap.Logger) {
	version := nc.ConnectedServerVersion()
	if err := r.checkNATS(version); err != nil {
		log.Error("this NATS is too old for the role", zap.Error(err))
	} else if nc.ConnectedClusterName() != "" && r.advisedNATS.newerThan(version) {
		log.Warn("this NATS is older than advised: a message that was refused for lack of room can fail for an hour when it is resent",
			zap.String("server", version), zap.Stringer("advised", r.advisedNATS))
	}
}
