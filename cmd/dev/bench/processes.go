package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/redis/go-redis/v9"
	"golang.org/x/term"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// progress takes what is worth seeing only while the benchmark runs: its progress and the servers' logs.
// Unless standard error is a terminal, that is thrown away.
var progress = func() io.Writer {
	if term.IsTerminal(int(os.Stderr.Fd())) {
		return os.Stderr
	}
	return io.Discard
}()

// lab starts the benchmark's processes and stops them again. After its first failure it does nothing more, so
// callers look at err once.
type lab struct {
	ctx context.Context
	dir string
	// weir is the program that is measured.
	weir    string
	running []*exec.Cmd
	err     error
}

// newLab builds Weir from this checkout, unless it is given a program.
func newLab(ctx context.Context, program string) *lab {
	l := &lab{ctx: ctx, weir: program}
	if l.dir, l.err = os.MkdirTemp("", "weir-bench"); l.err != nil || program != "" {
		return l
	}
	l.weir = filepath.Join(l.dir, "weir")
	// Weir is built in its own module, with the versions that it ships with.
	build := exec.CommandContext(ctx, "go", "build", "-C", "../../..", "-o", l.weir, "./cmd/weir")
	build.Stderr = os.Stderr
	l.fail(build.Run())
	return l
}

func (l *lab) fail(err error) {
	if l.err == nil {
		l.err = err
	}
}

func (l *lab) close() {
	for _, process := range slices.Backward(l.running) {
		_ = process.Process.Signal(syscall.SIGTERM) // It may have ended with the terminal's interrupt.
		_ = process.Wait()
	}
	os.RemoveAll(l.dir)
}

// newName returns a name for the files of the process that is started next.
func (l *lab) newName() string { return fmt.Sprint("process", len(l.running)) }

func (l *lab) write(name, text string) {
	l.fail(os.WriteFile(filepath.Join(l.dir, name), []byte(text), 0o600))
}

func (l *lab) freeAddress() string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if l.fail(err); err != nil {
		return ""
	}
	defer listener.Close()
	return listener.Addr().String()
}

func (l *lab) start(program string, args ...string) (pid int) {
	if l.err != nil {
		return 0
	}
	process := exec.Command(program, args...)
	process.Dir, process.Stderr = l.dir, progress
	if l.fail(process.Start()); l.err != nil {
		return 0
	}
	l.running = append(l.running, process)
	return process.Process.Pid
}

func (l *lab) startHelper(args ...string) (pid int) {
	self, err := os.Executable()
	l.fail(err)
	return l.start(self, append([]string{"-serve"}, args...)...)
}

func (l *lab) await(what string, ready func() bool) {
	for deadline := time.Now().Add(30 * time.Second); l.err == nil && !ready(); time.Sleep(20 * time.Millisecond) {
		if l.fail(l.ctx.Err()); time.Now().After(deadline) {
			l.fail(errors.New(what + " did not start; run this in a terminal to see its log"))
		}
	}
}

func (l *lab) awaitListening(what, address string) {
	l.await(what, func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
}

func (l *lab) awaitAnswer(what string, target loadgen.Target) {
	l.await(what, func() bool {
		ctx, cancel := context.WithTimeout(l.ctx, time.Second)
		defer cancel()
		return target(ctx, loadgen.Standard.Check(0)) == loadgen.Allowed
	})
}

func (l *lab) startRedis() (counters *redis.Client, pid int) {
	address := l.freeAddress()
	pid = l.start("redis-server", "--bind", "127.0.0.1", "--port", strings.TrimPrefix(address, "127.0.0.1:"), "--save", "")
	l.awaitListening("Redis", address)
	// With a connection for each caller, redis_rate is not held back by its pool.
	return redis.NewClient(&redis.Options{Addr: address, PoolSize: loadgen.InFlight}), pid
}

// stack is one Weir, with every role and its metrics on, and a NATS and a Redis of its own.
type stack struct {
	url     string
	nc      *nats.Conn
	redis   *redis.Client
	client  *client.Client
	servers servers
	// The addresses of the gateway's doors are empty unless they are open.
	api, envoy, proxy string
}

// startNATS gives a stack its NATS, and the caller's connection to it.
func (l *lab) startNATS(s *stack) {
	s.url = l.freeAddress()
	s.servers.nats = l.startHelper("nats", s.url, l.newName())
	l.awaitListening("NATS", s.url)
	if l.err == nil {
		s.nc, l.err = broker.Dial(s.url, broker.Access{})
	}
}

func (l *lab) startStack(program, policy string, flags ...string) (s stack) {
	s.redis, s.servers.redis = l.startRedis()
	l.startNATS(&s)
	l.serveOn(&s, program, policy, flags...)
	return s
}

// serveOn starts the Weir of a stack that has its NATS and its Redis, and waits until it answers.
func (l *lab) serveOn(s *stack, program, policy string, flags ...string) {
	name := l.newName()
	l.write(name+".yaml", policy)
	s.servers.service = l.start(program, append([]string{
		"serve", "--policy", name + ".yaml", "--data", name, "--http", "127.0.0.1:0",
		"--nats", s.url, "--redis", s.redis.Options().Addr, "--log-level", "warn",
	}, flags...)...)
	l.awaitAnswer("Weir", loadgen.Request(s.nc, subjects.CheckSubject))
	if l.err == nil {
		s.client, l.err = client.New(s.nc, client.Config{})
	}
}

// peakMemory is the most memory that the stack's Weir has held, in MB. Only Linux tells.
func (s stack) peakMemory() (float64, bool) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.servers.service))
	_, rest, found := strings.Cut(string(status), "VmHWM:")
	if err != nil || !found {
		return 0, false
	}
	kibibytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	return kibibytes * 1024 / 1e6, err == nil
}
