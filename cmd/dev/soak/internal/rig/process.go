package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

// process is one part of the rig. It can be started again after it was killed. Only one goroutine at a
// time may call its methods.
type process struct {
	dir     string
	command []string
	// crashed is told when the process ends without having been killed.
	crashed func(error)

	pid     int
	killed  atomic.Bool
	exited  chan struct{}
	cpuTime time.Duration
}

func (p *process) start() error {
	log, err := os.OpenFile(filepath.Join(p.dir, "log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(p.command[0], p.command[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = p.dir, log, log, childAttributes()
	// The user's own WEIR_ settings could point a process at a real database or a real on-call target.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(setting string) bool { return strings.HasPrefix(setting, "WEIR_") })
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", p.command[0], err)
	}
	exited := make(chan struct{})
	p.pid, p.exited = cmd.Process.Pid, exited
	p.killed.Store(false)
	go func() {
		defer close(exited)
		err := cmd.Wait()
		p.cpuTime += cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
		if !p.killed.Load() {
			p.crashed(err)
		}
	}()
	return nil
}

// signal signals the process's whole group, because Redis forks to write a snapshot.
func (p *process) signal(signal syscall.Signal) {
	select {
	case <-p.exited: // Its id may belong to another process by now.
	default:
		_ = syscall.Kill(-p.pid, signal) // It fails only if the process has just ended.
	}
}

func (p *process) kill() {
	p.killed.Store(true)
	p.signal(syscall.SIGKILL)
	<-p.exited
}

func (p *process) freeze() { p.signal(syscall.SIGSTOP) }

func (p *process) thaw() { p.signal(syscall.SIGCONT) }
