version: "2"
run:
  allow-parallel-runners: true
linters:
  default: standard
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
          files: ["**/limiter/internal/engine/*.go", "!$test"]
          deny:
            - {pkg: github.com/nats-io, desc: the engine knows neither NATS nor Redis}
            - {pkg: github.com/redis, desc: the engine knows neither NATS nor Redis}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
