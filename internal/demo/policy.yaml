# The platform preset, with budgets small enough and alerts quick enough to watch.
extends: platform
tenants:
  slovan: {limits: {tenant-total: 2500/minute}}
  spartak: {limits: {tenant-total: 1800/minute}}
  tatran: {limits: {tenant-total: 400/minute}}
  dukla: {limits: {tenant-total: 1500/minute}}
outbound:
  allow_networks: [127.0.0.1] # the demo's own receiver
  retry: [5s, 15s, 30s, 1m]
alerts:
  token_hits: {above: 150, severity: high}
  tenant_budget: {for: 1m}
