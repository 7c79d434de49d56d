# docker/make-env && docker compose -f docker/compose.yaml up -d --build
# See docs/containers.md.
name: weir

x-weir: &weir
  build: {context: .., dockerfile: docker/Dockerfile}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 30s
  depends_on: [nats]
  # The whole folder is mounted, because a file mounted alone goes stale when an editor saves by renaming.
  volumes: [./policy:/policy:ro]

x-settings: &settings
  WEIR_NATS: nats://nats:4222
  WEIR_POLICY: /policy/policy.yaml
  # A name without a value is passed on if .env sets it.
  WEIR_STORAGE:
  WEIR_LOG_LEVEL:
  WEIR_LOG_FORMAT:
  RATE_LIMIT_PER_MINUTE:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_EXPORTER_OTLP_HEADERS:

x-limiter: &limiter
  <<: *weir
  depends_on: [nats, redis]
  environment:
    <<: *settings
    WEIR_ROLES: limiter
    WEIR_NATS_USER: limiter
    WEIR_NATS_PASSWORD: ${NATS_LIMITER_PASSWORD:?run docker/make-env}
    WEIR_NATS_INBOX: _WEIR.limiter
    WEIR_REDIS: redis://:${REDIS_PASSWORD:?run docker/make-env}@redis:6379
    WEIR_DASHBOARD_TOKEN: ${DASHBOARD_TOKEN:?run docker/make-env}
    WEIR_STORE_TIMEOUT:
    WEIR_MEMORY_COUNTERS:

services:
  limiter-1:
    <<: *limiter
    ports: ["127.0.0.1:8480:8480"]

  limiter-2:
    <<: *limiter
    ports: ["127.0.0.1:8481:8480"]

  broadcast:
    <<: *weir
    environment:
      <<: *settings
      WEIR_ROLES: broadcast
      WEIR_NATS_USER: broadcast
      WEIR_NATS_PASSWORD: ${NATS_BROADCAST_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.broadcast

  outbound:
    <<: *weir
    environment:
      <<: *settings
      WEIR_ROLES: outbound
      WEIR_NATS_USER: outbound
      WEIR_NATS_PASSWORD: ${NATS_OUTBOUND_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.outbound
      WEIR_SECRETS_KEY:

  gateway:
    <<: *weir
    ports: ["127.0.0.1:8470:8470", "127.0.0.1:8471:8471", "127.0.0.1:8472:8472"]
    environment:
      <<: *settings
      WEIR_ROLES: gateway
      WEIR_NATS_USER: gateway
      WEIR_NATS_PASSWORD: ${NATS_GATEWAY_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.gateway
      WEIR_GATEWAY: 0.0.0.0:8470
      WEIR_GATEWAY_TOKEN: ${GATEWAY_TOKEN:?run docker/make-env}
      WEIR_GATEWAY_GRPC: 0.0.0.0:8471
      # The proxy runs once .env names an app for it, or has WEIR_PROXY=:8472 because the policy's routes name theirs.
      WEIR_PROXY: ${WEIR_PROXY:-${WEIR_UPSTREAM:+0.0.0.0:8472}}
      WEIR_UPSTREAM:
      WEIR_JWT_SECRET:

  # The admin API is a gateway of its own, so that the one above never holds an operator's permissions.
  admin:
    <<: *weir
    ports: ["127.0.0.1:8473:8473"]
    environment:
      <<: *settings
      WEIR_ROLES: gateway
      WEIR_NATS_USER: admin
      WEIR_NATS_PASSWORD: ${NATS_ADMIN_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.admin
      WEIR_GATEWAY: 0.0.0.0:8473
      WEIR_ADMIN_TOKEN: ${ADMIN_TOKEN:?run docker/make-env}

  audit:
    <<: *weir
    volumes: [./policy:/policy:ro, audit:/data]
    environment:
      <<: *settings
      WEIR_ROLES: audit
      WEIR_NATS_USER: audit
      WEIR_NATS_PASSWORD: ${NATS_AUDIT_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.audit
      WEIR_AUDIT_MONGO:
      WEIR_AUDIT_RETENTION_DAYS:
      WEIR_AUDIT_DAILY_SIZE:

  usage:
    <<: *weir
    environment:
      <<: *settings
      WEIR_ROLES: usage
      WEIR_NATS_USER: usage
      WEIR_NATS_PASSWORD: ${NATS_USAGE_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.usage

  alerts:
    <<: *weir
    environment:
      <<: *settings
      WEIR_ROLES: alerts
      WEIR_NATS_USER: alerts
      WEIR_NATS_PASSWORD: ${NATS_ALERTS_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.alerts
      WEIR_PAGERDUTY_KEY:
      WEIR_PAGERDUTY_URL:
      WEIR_PAGERDUTY_MIN_SEVERITY:
      WEIR_ALERTMANAGER:
      WEIR_ALERTMANAGER_MIN_SEVERITY:
      WEIR_SLACK_WEBHOOK:
      WEIR_SLACK_MIN_SEVERITY:
      WEIR_ALERT_WEBHOOK:
      WEIR_ALERT_WEBHOOK_MIN_SEVERITY:
      WEIR_DASHBOARD_URL:

  # The operator's commands: docker compose -f docker/compose.yaml run --rm weir status
  weir:
    build: {context: .., dockerfile: docker/Dockerfile}
    profiles: [commands]
    environment:
      WEIR_NATS: nats://nats:4222
      WEIR_NATS_USER: operator
      WEIR_NATS_PASSWORD: ${NATS_OPERATOR_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.operator
      WEIR_BY: ${USER:-operator}

  nats:
    image: nats:2.15
    restart: unless-stopped
    command: [--config, /etc/nats/nats.conf]
    ports: ["127.0.0.1:4222:4222"]
    volumes: [./nats.conf:/etc/nats/nats.conf:ro, jetstream:/data]
    environment:
      NATS_CALLER_PASSWORD: ${NATS_CALLER_PASSWORD:?run docker/make-env}
      NATS_DISPATCHER_PASSWORD: ${NATS_DISPATCHER_PASSWORD:?run docker/make-env}
      NATS_OPERATOR_PASSWORD: ${NATS_OPERATOR_PASSWORD}
      NATS_LIMITER_PASSWORD: ${NATS_LIMITER_PASSWORD}
      NATS_BROADCAST_PASSWORD: ${NATS_BROADCAST_PASSWORD}
      NATS_OUTBOUND_PASSWORD: ${NATS_OUTBOUND_PASSWORD}
      NATS_GATEWAY_PASSWORD: ${NATS_GATEWAY_PASSWORD}
      NATS_ADMIN_PASSWORD: ${NATS_ADMIN_PASSWORD}
      NATS_AUDIT_PASSWORD: ${NATS_AUDIT_PASSWORD}
      NATS_USAGE_PASSWORD: ${NATS_USAGE_PASSWORD}
      NATS_ALERTS_PASSWORD: ${NATS_ALERTS_PASSWORD}

  redis:
    image: redis:7.2
    restart: unless-stopped
    # The append-only file keeps daily budgets through a restart. Eviction is off because it would reset counters silently.
    command: [--requirepass, "${REDIS_PASSWORD}", --appendonly, "yes", --maxmemory, 512mb, --maxmemory-policy, noeviction]
    volumes: [redis:/data]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run docker/make-env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/weir.json

volumes:
  audit:
  grafana:
  jetstream:
  prometheus:
  redis:
