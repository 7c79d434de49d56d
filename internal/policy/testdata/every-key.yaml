version: 1
timezone: Europe/Bratislava
on_store_failure: closed
doors: [proxy, nats]
ids: {keep: 90s, keep_with_units: 2h}
prices:
  "gpt-*": {input: 1.25, cached_input: 0.125, cache_write: 2, output: 10}
tiers:
  pro: {multiplier: 2.5, only: [calls]}
tenants:
  acme: {tier: pro, cycle_day: 15, limits: {calls: 70/month}}
bypass:
  - {name: probes, match: {resource: health}, audit: true}
rules:
  - {name: calls, per: [tenant], algorithm: fixed_window, limit: {default: 10/month, pro: 50/month}, included: {default: 5}, meter: true, notify: [33.333333%, 100%]}
  - {name: login, match: [{resource: login}, {operation: sign-in}], unless: {attrs.challenge: passed}, require: {scopes: login}, per: [ip], unit: failures,
     limit: 5/minute, block: 1m, action: challenge, scale: false, on_store_failure: local, cooldown: {after: 3, for: [1m, 5m], forget: 1h}}
  - {name: bulk, match: {service: search}, per: [user], algorithm: token_bucket, limit: 10/second, burst: 20, shadow: true, scale: true}
  - {name: even, match: {resource: mail}, per: [user], algorithm: leaky_bucket, limit: 10/second, queue: 4}
  - {name: turns, match: {resource: pay}, per: [], limit: 80/second, wait: 30s}
  - {name: streams, per: [user], algorithm: concurrency, limit: 3, ttl: 30s}
  - {name: spend, per: [tenant], unit: microusd, algorithm: fixed_window, limit: $20/month}
adaptive:
  - {name: search, service: search, rules: [bulk], latency: 300ms, errors: 5%, floor: 12.3456789%, spare: [pro]}
outbound:
  allow_networks: [10.0.0.0/8]
  retry: [1s, 1m]
  timeout: 5s
  proxy: http://proxy.example:3128
  queues:
    webhooks: {rate: 5/second, per: [tenant], max_pending: 100, final: [410], keep_delivered: 1h}
alerts:
  token_hits: {above: 7, within: 2m, severity: low}
  subnet_surge: {above: 70, within: 2m, addresses: 9, block: 5m}
  tenant_budget: {rule: calls, above: 75%, for: 3m}
  store_down: {for: 20s}
  dead_letters: {disabled: true}
gateway:
  trusted_proxies: [10.0.0.0/8]
  address_header: X-Real-IP
  on_unreachable: closed
  cors_origins: ["https://app.example"]
  api_key_header: X-Key
  unknown_keys: reject
  report_load: search
  jwt: {jwks: "https://id.example/keys", issuer: id, audience: app, claims: {user: email, tenant: org, tier: plan, scopes: scope}}
  routes:
    - {path: /app/, resource: login, service: search, operation: read, cost: 2, upstream: "http://app:3000", fields: {account: body.email}, count: {failures: [401]}}
    - {path: /app/narrower, count: {failures: [403]}, fields: {account: query.email}, only_get: true, stream: true}
    - {path: /v1/, llm: true}
    - {path: /v1/narrower, llm: true}
    - {path: /usage, usage: true}
    - {path: /mcp, mcp: true, tools: {search: {cost: 3}}}
