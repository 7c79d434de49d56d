package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/weir/weir/cmd/internal/loadgen"
)

// echoCommand answers NATS requests without doing any work, which gives `weir bench` a baseline.
// It runs in a process of its own, as Weir does, so that the two are measured alike. It reads its
// settings from standard input, which keeps credentials off the command line, and ends when that closes.
type echoCommand struct{}

func (echoCommand) Run(term terminal) error {
	var settings remote
	if err := json.NewDecoder(os.Stdin).Decode(&settings); err != nil {
		return err
	}
	nc, err := settings.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	subject := "weir.bench.echo." + rand.Text()[:8]
	if err := loadgen.Echo(nc, subject); err != nil {
		return err
	}
	fmt.Fprintln(term.out, subject)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func startEcho(ctx context.Context, settings *remote, term terminal) (subject string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	child := exec.CommandContext(ctx, self, "echo")
	child.Stderr = term.err
	input, inErr := child.StdinPipe()
	output, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr, child.Start()); err != nil {
		return "", nil, fmt.Errorf("start the echo: %w", err)
	}
	stop = func() {
		input.Close()
		_ = child.Wait() // It has printed its own error.
	}
	if err = json.NewEncoder(input).Encode(settings); err == nil {
		_, err = fmt.Fscanln(bufio.NewReader(output), &subject)
	}
	if err != nil {
		stop()
		return "", nil, fmt.Errorf("start the echo: %w", err)
	}
	return subject, stop, nil
}
