# The platform preset, with budgets small enough and alerts quick enough to watch.
extends: platform
tenants:
  slovan: {limits: {tenant-total: 2500/minute}}
  spartak: {limits: {tenant-total: 1800/minute}}
  tatran: {limits: {tenant-total: 400/minute}}
  dukla: {limits: {tenant-total: 1500/minute}}
prices: # dollars for a million tokens of two made-up models
  "coach-*": {input: 3, cached_input: 0.3, output: 15}
  coach-mini: {input: 0.25, output: 2}
rules:
  - name: ai-spend
    per: [tenant]
    unit: microusd
    algorithm: fixed_window
    limit: {default: $1/month, premium: $50/month}
    meter: true
    notify: [80%]
  - {name: ai-models, per: [tenant, attrs.model], unit: microusd, algorithm: fixed_window, limit: unlimited/month, meter: true}
  - name: calls
    per: [tenant]
    algorithm: fixed_window
    limit: {default: 100000/month, premium: 1000000/month}
    included: {premium: 500000}
    meter: true
  - name: search
    match: {operation: search}
    per: [principal]
    limit: 30/minute
    cooldown: {after: 20, for: [5m, 1h]}
adaptive:
  - {name: courier, service: courier-mcp, rules: [courier-read], latency: 300ms, floor: 40%}
outbound:
  allow_networks: [127.0.0.1] # the demo's own receiver
  retry: [5s, 15s, 30s, 1m]
alerts:
  token_hits: {above: 150, severity: high}
  tenant_budget: {for: 1m}
