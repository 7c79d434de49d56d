//go:build unix

package upstream

import (
	"errors"
	"net"
	"syscall"
)

const canSeeQuiet = true

// isQuiet says, without waiting, that a socket is open and has nothing to be read. One that is not quiet may lose a byte.
func isQuiet(conn net.Conn) (quiet bool) {
	raw, err := conn.(syscall.Conn).SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		_, err := syscall.Read(int(fd), make([]byte, 1))
		quiet = errors.Is(err, syscall.EAGAIN)
	}) == nil && quiet
}
