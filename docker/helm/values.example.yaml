# Every role under a NATS user of its own, as docker/nats.conf defines them, with TLS and monitoring.
# The Secret "weir" holds each key that is named here.
nats:
  url: nats://nats:4222
settings:
  storage: 2GiB
secrets:
  redis: {name: weir, key: redis-url}
tls:
  secretName: weir-tls
monitoring:
  serviceMonitor: true
  rules: true
  tlsConfig: {serverName: weir.example, ca: {secret: {name: weir-tls, key: ca.crt}}}

roles:
  limiter:
    settings: {nats-user: limiter, nats-inbox: _WEIR.limiter}
    secrets:
      nats-password: {name: weir, key: nats-limiter}
      dashboard-token: {name: weir, key: dashboard-token}
  broadcast:
    settings: {nats-user: broadcast, nats-inbox: _WEIR.broadcast}
    secrets:
      nats-password: {name: weir, key: nats-broadcast}
  outbound:
    settings: {nats-user: outbound, nats-inbox: _WEIR.outbound}
    secrets:
      nats-password: {name: weir, key: nats-outbound}
  alerts:
    settings: {nats-user: alerts, nats-inbox: _WEIR.alerts}
    secrets:
      nats-password: {name: weir, key: nats-alerts}
  usage:
    settings: {nats-user: usage, nats-inbox: _WEIR.usage}
    secrets:
      nats-password: {name: weir, key: nats-usage}
  audit:
    settings: {nats-user: audit, nats-inbox: _WEIR.audit}
    secrets:
      nats-password: {name: weir, key: nats-audit}
  gateway:
    replicas: 2
    settings: {nats-user: gateway, nats-inbox: _WEIR.gateway}
    secrets:
      nats-password: {name: weir, key: nats-gateway}
      gateway-token: {name: weir, key: gateway-token}
  admin:
    replicas: 1
    settings: {nats-user: admin, nats-inbox: _WEIR.admin}
    secrets:
      nats-password: {name: weir, key: nats-admin}
      admin-token: {name: weir, key: admin-token}
