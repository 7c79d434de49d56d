package rig

import "syscall"

// childAttributes gives a child a process group of its own, and has the kernel kill it if the rig dies.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
