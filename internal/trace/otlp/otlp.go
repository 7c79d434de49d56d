// Package otlp exports the roles' spans, as OpenTelemetry's standard variables say.
package otlp

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/trace"
)

// flushTimeout is how long a stopping process waits for the receiver to take its last spans.
const flushTimeout = 3 * time.Second

// Start turns tracing on if the variables ask for it. The returned function exports what is left.
//
// A wrong variable is logged, and Weir runs without tracing. These variables are often set for every
// program of a cluster, and must not keep a limiter from starting.
func Start(ctx context.Context, log *zap.Logger) (stop func()) {
	if !isAskedFor() {
		return func() {}
	}
	failures := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		failures.Do(func() { log.Warn("tracing has failed, and spans may be lost", zap.Error(err)) })
	}))
	exporter, err := newExporter(ctx)
	if err != nil {
		log.Error("tracing is off", zap.Error(err))
		return func() {}
	}
	// A malformed variable still leaves the attributes that could be read.
	service, err := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", "weir")), resource.WithHost(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err)
	}
	// The batcher's queue is bounded, and drops spans rather than make a check wait.
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter), sdk.WithResource(service))
	turnOff := trace.Use(provider)
	log.Info("tracing is on")
	return func() {
		turnOff()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			otel.Handle(err)
		}
	}
}

// choice reads a variable whose value is one of a few words.
func choice(variable string) string { return check.Name(os.Getenv(variable)) }

func isAskedFor() bool {
	exporter := choice("OTEL_TRACES_EXPORTER")
	if exporter == "none" || choice("OTEL_SDK_DISABLED") == "true" {
		return false
	}
	return exporter != "" || os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT") != "" || os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") != ""
}

func newExporter(ctx context.Context) (sdk.SpanExporter, error) {
	if name := choice("OTEL_TRACES_EXPORTER"); name != "" && name != "otlp" {
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER is %q, and Weir has only otlp", name)
	}
	switch protocol := cmp.Or(choice("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), choice("OTEL_EXPORTER_OTLP_PROTOCOL")); protocol {
	case "", "http/protobuf":
		return otlptracehttp.New(ctx)
	case "grpc":
		return otlptracegrpc.New(ctx)
	default:
		return nil, fmt.Errorf("the OTLP protocol is %q, and Weir has only http/protobuf and grpc", protocol)
	}
}
