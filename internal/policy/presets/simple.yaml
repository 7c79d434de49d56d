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
