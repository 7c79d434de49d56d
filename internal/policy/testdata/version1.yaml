# Every key of version 1. Later releases have to read this file.
version: 1
extends: simple
timezone: Europe/Bratislava
on_store_failure: local
ids: {keep: 5m, keep_with_units: 2h}
tiers:
  premium: {multiplier: 5}
  system: {only: [login]}
tenants:
  slovan: {tier: premium, limits: {budget: 4000/minute, webhooks: 10/minute}}
bypass:
  - {name: emergency, match: {scopes: [bypass_rate_limits]}}
  - {name: static, disabled: true}
rules:
  - {name: per-minute, disabled: true}
  - name: login
    match: {resource: auth.login, authenticated: false}
    unless: {ip: [10.0.0.0/8]}
    require: {attrs.form: "v*"}
    per: [ip, account]
    limit: 5/minute
    algorithm: sliding_log
    block: 30s
    action: challenge
    on_store_failure: closed
  - {name: budget, per: [tenant], limit: 1000/month, algorithm: fixed_window, unit: tokens, scale: false}
  - {name: bursty, per: [principal], limit: 100/minute, algorithm: token_bucket, burst: 20, shadow: true}
  - {name: paced, per: [], limit: 80/second, algorithm: leaky_bucket, queue: 0}
  - {name: streams, per: [node], limit: 10, algorithm: concurrency, ttl: 30s}
outbound:
  allow_networks: [192.168.0.0/16]
  retry: [5s, 1m]
  timeout: 10s
  queues:
    webhooks: {rate: 100/minute, per: [tenant], max_pending: 500}
    payments: {rate: 80/second, per: [], final: [400, 402]}
alerts:
  token_hits: {above: 50, within: 2h, severity: low}
  anonymous_ip_hits: {disabled: true}
  subnet_surge: {above: 5000, within: 10m, addresses: 7, severity: high, block: 1h}
  tenant_budget: {rule: budget, above: 90%, for: 20m, severity: medium}
  store_down: {for: 1s, severity: critical}
  webhook_backlog: {for: 1h, severity: high}
  dead_letters: {above: 3, within: 10m, severity: low}
