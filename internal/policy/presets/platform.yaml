# Preset "platform": limits for a multi-tenant platform built from MCP servers.
#
# A call must pass every rule that applies to it. The principal is the API key, else the user, else
# the token, so a refreshed JWT resets nothing. Callers name the operation: read, search, write,
# mutate (a structural or destructive change) or bulk. Limits of 10 or less use sliding_log, which is
# exact; a rule that names no algorithm uses sliding_window.
version: 1
timezone: Europe/Bratislava
on_store_failure: open

tiers:
  anonymous: {multiplier: 1}
  default: {multiplier: 1}
  premium: {multiplier: 5}
  system: {only: [system-guard]} # server to server

bypass:
  - {name: health, match: {resource: health}, audit: false}
  - {name: emergency, match: {scopes: [bypass_rate_limits]}}
  # - {name: service-tokens, match: {token: [svc_backup, svc_migration]}}

rules:
  # Addresses. An office shares one, so for signed-in users this is only a wide outer guard.
  - name: ip-anonymous
    match: {authenticated: false}
    unless: {resource: preflight, attrs.credential: none} # see gateway.preflight
    per: [ip]
    limit: 30/minute
  - name: ip-authenticated
    match: {authenticated: true}
    per: [ip]
    limit: 600/minute
    scale: true

  # Signing in. These keep counting in each replica while Redis is down.
  - name: login
    match: {resource: auth.login}
    per: [ip]
    limit: 5/minute
    algorithm: sliding_log
    block: 30s
    on_store_failure: local
  # A login reserves {"failures": 1} and settles 0 on success.
  - name: login-failures
    match: {resource: auth.login}
    unless: {attrs.challenge: passed}
    per: [ip, account]
    limit: 5/15m
    algorithm: sliding_log
    unit: failures
    action: challenge
    on_store_failure: local

  # Accounts.
  - name: password-reset
    match: {resource: auth.password_reset}
    per: [ip]
    limit: 3/hour
    algorithm: sliding_log
  - name: registration
    match: {resource: auth.register}
    per: [ip]
    limit: 3/hour
    algorithm: sliding_log
  - name: auth-write
    match: {service: auth, operation: write}
    per: [ip]
    limit: 30/minute
  - name: auth-mutate
    match: {service: auth, operation: mutate}
    per: [ip]
    limit: 5/minute
    algorithm: sliding_log

  # Each principal.
  - name: registry-read
    match: {service: registry-mcp, operation: read}
    per: [principal]
    limit: 1000/minute
  - name: registry-write
    match: {service: registry-mcp, operation: [write, mutate]}
    per: [principal]
    limit: 60/minute
  - name: activity-create
    match: {resource: mcp.tool.create_activity}
    per: [principal]
    limit: 30/minute
  - name: comment-create
    match: {resource: mcp.tool.create_comment}
    per: [principal]
    limit: 10/minute
    algorithm: sliding_log
  - name: message-send
    match: {resource: [mcp.tool.send_message, broadcast.send]}
    per: [principal]
    limit: 60/minute
  - name: search
    match: {operation: search}
    per: [principal]
    limit: 30/minute
    # This would shut out a caller that ignores its waits, for longer each time:
    # cooldown: {after: 20, for: [5m, 1h, 24h], forget: 24h}
  # A bulk call that says how many records it carries is limited by those instead.
  - name: bulk
    match: {operation: bulk}
    unless: {units.records: "*"}
    per: [principal]
    limit: 5/hour
    algorithm: sliding_log

  # Each tenant.
  - name: tenant-total
    per: [tenant]
    limit: 10000/minute
  - name: tenant-write
    match: {operation: [write, mutate]}
    per: [tenant]
    limit: 1000/minute
  - name: tenant-search
    match: {operation: search}
    per: [tenant]
    limit: 500/minute

  # Costly tools.
  - name: register-person
    match: {resource: mcp.tool.register_person}
    per: [tenant]
    limit: 100/hour
  - name: link-messages
    match: {resource: mcp.tool.link_message_range_to_activity}
    per: [user]
    limit: 50/hour
  - name: mentoring-cycle
    match: {resource: mcp.tool.complete_mentoring_cycle}
    per: [user]
    limit: 10/day
    algorithm: sliding_log
  - name: export-principal
    match: {resource: data-export}
    per: [principal]
    limit: 1/hour
    algorithm: sliding_log
  - name: export-user
    match: {resource: data-export}
    per: [user]
    limit: 1/hour
    algorithm: sliding_log
  - name: export-tenant
    match: {resource: data-export}
    per: [tenant]
    limit: 100/day

  # registry-mcp, for each tenant.
  - name: registry-tenant-read
    match: {service: registry-mcp, operation: read}
    per: [tenant]
    limit: 10000/minute
  - name: registry-tenant-write
    match: {service: registry-mcp, operation: write}
    per: [tenant]
    limit: 1000/minute
  - name: registry-tenant-mutate
    match: {service: registry-mcp, operation: mutate}
    per: [tenant]
    limit: 100/hour
  - name: registry-bulk
    match: {service: registry-mcp, operation: bulk}
    require: {scopes: registry.bulk}
    per: [tenant]
    limit: 10000/hour
    algorithm: token_bucket
    unit: records

  # activity-mcp.
  - name: activity-read
    match: {service: activity-mcp, operation: read}
    per: [principal]
    limit: 1000/minute
  - name: activity-write
    match: {service: activity-mcp, operation: write}
    per: [principal]
    limit: 60/minute
  - name: activity-mutate
    match: {service: activity-mcp, operation: mutate}
    per: [principal]
    limit: 30/minute
  - name: activity-bulk
    match: {service: activity-mcp, operation: bulk}
    require: {scopes: activity.bulk}
    per: [principal]
    limit: 500/hour
    algorithm: token_bucket
    unit: records

  # courier-mcp.
  - name: courier-read
    match: {service: courier-mcp, operation: read}
    per: [principal]
    limit: 1000/minute
  - name: courier-write
    match: {service: courier-mcp, operation: write}
    per: [principal]
    limit: 100/minute
  - name: courier-mutate
    match: {service: courier-mcp, operation: mutate}
    per: [principal]
    limit: 60/minute

  # AI agents. No tier raises these, and a write must say what it is for.
  - name: agent-total
    match: {scopes: mcp.ai_agent}
    per: [principal]
    limit: 120/minute
    scale: false
  - name: agent-write
    match: {scopes: mcp.ai_agent, operation: [write, mutate]}
    require: {intent: "*"}
    per: [principal]
    limit: 20/minute
    scale: false

  # AI tokens, until midnight. A call reserves an estimate and settles what it used.
  - name: ai-tokens
    per: [principal]
    limit: 50000/day
    algorithm: fixed_window
    unit: tokens
    on_store_failure: local
  - name: ai-tokens-tenant
    per: [tenant]
    limit: 5000000/day
    algorithm: fixed_window
    unit: tokens
    on_store_failure: local

  # Never felt under normal load, but it stops a loop between servers.
  - name: system-guard
    match: {tier: system}
    per: [principal]
    limit: 100000/minute

  # Open connections, held as leases.
  - name: sse-principal
    match: {resource: sse}
    per: [principal]
    limit: 10
    algorithm: concurrency
  - name: sse-ip
    match: {resource: sse}
    per: [ip]
    limit: 100
    algorithm: concurrency
  - name: sse-node
    match: {resource: sse}
    per: [node]
    limit: 5000
    algorithm: concurrency

  # Requests through the gateway. It cannot verify an API key, so this is all that made-up keys can buy.
  - name: gateway.unverified
    match: {attrs.credential: [api_key, none]}
    unless: {resource: preflight, attrs.credential: none}
    per: [ip]
    limit: 600/minute
  # A browser sends a CORS preflight without credentials, even for a user who is signed in.
  - name: gateway.preflight
    match: {resource: preflight, attrs.credential: none}
    per: [ip]
    limit: 600/minute

  # The platform's own calls to its payment provider, when it needs the answer. They wait for their turns.
  # The queue "payments" is for those that need none, and has a rate of its own.
  - name: payment-turns
    match: {resource: payments.send}
    per: []
    limit: 80/second
    wait: 30s

gateway:
  routes:
    - {path: /health, resource: health, only_get: true}
    - {path: /static/, resource: static, only_get: true}

outbound:
  allow_networks: [] # private ranges that webhooks may reach
  retry: [5s, 1m, 5m, 30m, 2h, 5h, 10h]
  timeout: 15s
  queues:
    webhooks: {rate: 100/minute, per: [tenant], max_pending: 100000} # scaled by tier
    payments: {rate: 80/second, per: [], final: [400, 402]} # one bucket for all

alerts:
  token_hits: {above: 100, within: 1h, severity: medium}
  anonymous_ip_hits: {above: 1000, within: 1h, severity: high}
  subnet_surge: {above: 5000, within: 10m, addresses: 5, severity: high} # "block: 1h" shuts the subnet out
  tenant_budget: {rule: tenant-total, above: 80%, for: 30m, severity: medium}
  store_down: {for: 5s, severity: critical}
  webhook_backlog: {for: 30m, severity: medium}
  dead_letters: {above: 0, within: 1h, severity: medium}
