version: "2"
run:
  allow-parallel-runners: true
linters:
  default: standard
  disable: [govet] # `make lint` runs go vet itself.
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - funlen
    - gocognit
    - gocritic
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    funlen: {lines: 70, statements: 50}
    gocognit: {min-complexity: 30}
    nolintlint: {require-explanation: true, require-specific: true}
    depguard:
      rules:
        subjects:
          files: ["**/subjects/*.go"]
          allow: [$gostd, github.com/weir/weir/subjects]
        foundations:
          files: ["${base-path}/internal/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/limiter, desc: the roles stand on these packages}
            - {pkg: github.com/weir/weir/outbound, desc: the roles stand on these packages}
            - {pkg: github.com/weir/weir/consumers, desc: the roles stand on these packages}
            - {pkg: github.com/weir/weir/cmd, desc: the commands stand on everything else}
        limiter:
          files: ["${base-path}/limiter/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/outbound, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/consumers, desc: roles meet through NATS}
        outbound:
          files: ["${base-path}/outbound/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/limiter, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/consumers, desc: roles meet through NATS}
            - {pkg: github.com/redis, desc: webhooks keep their pace while Redis is down}
        consumers:
          files: ["${base-path}/consumers/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/limiter, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/outbound, desc: roles meet through NATS}
            - {pkg: github.com/redis, desc: nothing on the way to on-call may need Redis}
        callers:
          files: ["${base-path}/limiter/{client,httplimit,mcplimit}/*.go", "${base-path}/outbound/webhook/*.go", "!$test"]
          deny:
            - {pkg: github.com/nats-io/nats-server, desc: callers link no server}
            - {pkg: github.com/redis, desc: callers reach the counts through Weir}
            - {pkg: go.opentelemetry.io/otel/sdk, desc: callers choose their own tracing}
            - {pkg: github.com/weir/weir/internal/policy, desc: only Weir reads the policy}
            - {pkg: github.com/weir/weir/limiter/gateway, desc: the gateway is a caller too}
        gateway:
          files: ["${base-path}/limiter/gateway/**", "!$test"]
          deny:
            - {pkg: github.com/redis, desc: the gateway keeps no counts}
            - {pkg: github.com/weir/weir/limiter/internal/engine, desc: the gateway asks and the limiter decides}
            - {pkg: github.com/weir/weir/limiter/internal/pipeline, desc: the gateway asks and the limiter decides}
            - {pkg: github.com/weir/weir/limiter/internal/store, desc: the gateway keeps no counts}
        one-consumer-each:
          files: ["${base-path}/consumers/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/consumers/audit$, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/consumers/alerts$, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/consumers/usage$, desc: roles meet through NATS}
        commands:
          files: ["${base-path}/cmd/**", "!${base-path}/cmd/dev/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/cmd/dev, desc: the soak and the benchmark are not shipped}
        engine:
          files: ["**/limiter/internal/engine/*.go", "**/limiter/internal/pipeline/*.go", "!$test"]
          deny:
            - {pkg: github.com/nats-io, desc: the engine and the pipeline know neither NATS nor Redis}
            - {pkg: github.com/redis, desc: the engine and the pipeline know neither NATS nor Redis}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
