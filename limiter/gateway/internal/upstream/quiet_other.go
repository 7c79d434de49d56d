//go:build !unix

package upstream

import "net"

// canSeeQuiet is false where a socket cannot be looked at without waiting.
const canSeeQuiet = false

func isQuiet(net.Conn) bool { return false }
