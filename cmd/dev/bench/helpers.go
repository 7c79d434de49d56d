package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/gubernator-io/gubernator/v2"
	"github.com/sirupsen/logrus"
	"go.uber.org/zap"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/bus/broker"
)

const echoSubject = "weir.bench.echo.peers"

// serve runs a server in a process of its own, as it would be deployed, until ctx ends.
func serve(ctx context.Context, helper string, args []string) error {
	switch helper {
	case "nats":
		server, err := broker.Start(broker.Config{Listen: args[0], Dir: args[1], Logger: zap.NewNop()})
		if err != nil {
			return err
		}
		defer server.Stop()
	case "echo":
		nc, err := broker.Dial(args[0], broker.Access{})
		if err != nil {
			return err
		}
		defer nc.Close()
		if err := loadgen.Echo(nc, echoSubject); err != nil {
			return err
		}
	case "bare":
		return serveBare(ctx, args[0], args[1])
	case "payments":
		return sendPayments(ctx, args)
	case "workers":
		return runWorkers(ctx, args[0], args[1], args[2])
	case "gubernator":
		daemon, err := startGubernator(ctx, args[0], args[1])
		if err != nil {
			return err
		}
		defer daemon.Close()
	default:
		return fmt.Errorf("no helper is named %q", helper)
	}
	<-ctx.Done()
	return nil
}

// startGubernator keeps its defaults, except that it is one node and finds no peers.
func startGubernator(ctx context.Context, grpcAddress, httpAddress string) (*gubernator.Daemon, error) {
	for name, value := range map[string]string{
		"GUBER_GRPC_ADDRESS": grpcAddress, "GUBER_HTTP_ADDRESS": httpAddress, "GUBER_PEER_DISCOVERY_TYPE": "none",
	} {
		if err := os.Setenv(name, value); err != nil {
			return nil, err
		}
	}
	quiet := logrus.New()
	quiet.SetOutput(io.Discard)
	config, err := gubernator.SetupDaemonConfig(quiet, nil)
	if err != nil {
		return nil, err
	}
	config.Logger = quiet
	daemon, err := gubernator.SpawnDaemon(ctx, config)
	if err != nil {
		return nil, err
	}
	daemon.SetPeers([]gubernator.PeerInfo{{GRPCAddress: grpcAddress, HTTPAddress: httpAddress, IsOwner: true}})
	return daemon, nil
}
