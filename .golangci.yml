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
          files: ["**/limiter/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/outbound, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/consumers, desc: roles meet through NATS}
        outbound:
          files: ["**/outbound/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/limiter, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/consumers, desc: roles meet through NATS}
            - {pkg: github.com/redis, desc: webhooks keep their pace while Redis is down}
        consumers:
          files: ["**/consumers/**", "!$test"]
          deny:
            - {pkg: github.com/weir/weir/limiter, desc: roles meet through NATS}
            - {pkg: github.com/weir/weir/outbound, desc: roles meet through NATS}
            - {pkg: github.com/redis, desc: nothing on the way to on-call may need Redis}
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
