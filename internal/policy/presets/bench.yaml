# Preset "bench": the policy that `weir bench` is measured against.
version: 1

rules:
  # The standard workload meets three gates, with limits too high to refuse.
  - {name: ip, per: [ip], limit: 1000M/minute}
  - {name: principal, per: [principal], limit: 1000M/minute}
  - {name: tenant-total, per: [tenant], limit: 1000M/minute}

  # `weir bench --flood` meets this one too, which refuses each user's second check.
  - {name: flood, match: {resource: bench.flood}, per: [principal], limit: 1/hour, algorithm: sliding_log}
