# docker/make-env && docker compose -f docker/compose.yaml up -d --build
# See docs/docker.md.
name: weir

x-weir: &weir
  build: {context: .., dockerfile: docker/Dockerfile}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 30s
  depends_on: [nats]
  # The folder, since a file mounted alone does not follow an editor's rename.
  volumes: [./policy:/policy:ro]

x-settings: &settings
  WEIR_NATS: nats://nats:4222
  WEIR_POLICY: /policy/policy.yaml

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

  audit:
    <<: *weir
    volumes: [./policy:/policy:ro, audit:/data]
    environment:
      <<: *settings
      WEIR_ROLES: audit
      WEIR_NATS_USER: audit
      WEIR_NATS_PASSWORD: ${NATS_AUDIT_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.audit
      # A name without a value is passed on if .env sets it.
      WEIR_AUDIT_MONGO:

  alerts:
    <<: *weir
    environment:
      <<: *settings
      WEIR_ROLES: alerts
      WEIR_NATS_USER: alerts
      WEIR_NATS_PASSWORD: ${NATS_ALERTS_PASSWORD:?run docker/make-env}
      WEIR_NATS_INBOX: _WEIR.alerts
      WEIR_PAGERDUTY_KEY:
      WEIR_ALERTMANAGER:
      WEIR_SLACK_WEBHOOK:
      WEIR_ALERT_WEBHOOK:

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
      NATS_AUDIT_PASSWORD: ${NATS_AUDIT_PASSWORD}
      NATS_ALERTS_PASSWORD: ${NATS_ALERTS_PASSWORD}

  redis:
    image: redis:7.2
    restart: unless-stopped
    # The log keeps daily budgets across a restart. Eviction would forget counters unseen.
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
