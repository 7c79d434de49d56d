package testenv

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// Process is a program that a test started.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Start runs a program in a folder of its own until the test ends. Its output is logged if the test fails.
func Start(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	p := &Process{cmd: exec.Command(program, args...), exited: make(chan struct{})}
	p.cmd.Dir, p.cmd.Stdout, p.cmd.Stderr = t.TempDir(), p, p
	Must(t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // The exit code is read from ProcessState.
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.Kill()
		if output := p.Output(); t.Failed() {
			t.Logf("%s printed:\n%s", filepath.Base(program), output[max(0, len(output)-4000):])
		}
	})
	return p
}

// Write collects the program's output.
func (p *Process) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(data)
}

// Output is all that the program has printed.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Signal sends a signal, unless the program has ended.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Kill ends the program as a crash would, and waits for that.
func (p *Process) Kill() {
	p.Signal(os.Kill)
	<-p.exited
}

// Wait returns the program's exit code.
func (p *Process) Wait() int {
	<-p.exited
	return p.cmd.ProcessState.ExitCode()
}

// AwaitListening waits until the program accepts connections on the address.
func (p *Process) AwaitListening(t testing.TB, address string) {
	t.Helper()
	Eventually(t, "a listener on "+address, func() bool {
		select {
		case <-p.exited:
			t.Fatalf("%s ended before it listened", p.cmd.Path)
		default:
		}
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
}

// BuildWeir compiles cmd/weir and returns the program's path.
func BuildWeir(t testing.TB) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "weir")
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", program, "github.com/weir/weir/cmd/weir")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build weir: %v\n%s", err, output)
	}
	return program
}
