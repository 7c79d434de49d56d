# Preset "simple": so many requests per wall-clock minute, for each user and for each API key.
version: 1
on_store_failure: open

bypass:
  - {name: health, match: {resource: health}, audit: false}
  - {name: static, match: {resource: static}, audit: false}

rules:
  # The principal is the API key, else the user (a JWT's "sub"), so all of a user's logins share a
  # counter and each key has its own. RATE_LIMIT_PER_MINUTE sets the limit; zero or less turns it off.
  - name: per-minute
    per: [principal]
    algorithm: fixed_window
    limit: 60/minute
    # This would shut out a caller that ignores its waits, for longer each time:
    # cooldown: {after: 60, for: [5m, 1h, 24h], forget: 24h}
  # The gateway cannot verify an API key, so this is all that made-up keys, or no credentials, can buy.
  # It is ten times RATE_LIMIT_PER_MINUTE where that is more.
  - name: gateway.unverified
    match: {attrs.credential: [api_key, none]}
    per: [ip]
    algorithm: fixed_window
    limit: 600/minute

gateway:
  api_key_header: X-API-Key
  routes:
    - {path: /health, resource: health, only_get: true}
    - {path: /static/, resource: static, only_get: true}
