# docs/containers.md shows how to install this chart.

image:
  # Build docker/Dockerfile, and push it to your own registry.
  repository: weir
  tag: latest
  pullPolicy: IfNotPresent
  pullSecrets: []

nats:
  # Required, unless `secrets` has `nats`. Separate several URLs with commas.
  url: ""
  # Copies of each stream. Use 3 on a cluster.
  replicas: 1

redis:
  # Required, unless `secrets` has `redis`, which is where a URL with a password belongs.
  url: ""
  mode: single

# The text of the policy file. Use --set-file policy=policy.yaml.
policy: |
  extends: platform

# Further flags of `weir serve` for every role, such as {storage: 2GiB, log-level: warn}.
settings: {}
# Flags that are read from Secrets of yours, such as {nats-password: {name: weir, key: password}}.
secrets: {}
# Further environment variables, as a pod lists them, such as those for tracing.
env: []

tls:
  # A Secret of type kubernetes.io/tls. With it, every port speaks TLS.
  secretName: ""

# A role with 0 replicas does not run. Each role can have its own `settings`, `secrets`, `resources`,
# `nodeSelector`, `tolerations` and `affinity`, which are laid over those for every role.
roles:
  limiter: {replicas: 2}
  broadcast: {replicas: 1}
  outbound: {replicas: 1}
  alerts: {replicas: 1}
  usage: {replicas: 1}
  audit: {replicas: 1}
  # It serves the HTTP API and Envoy's protocol, and the proxy too if its settings or a route of the policy have `upstream`.
  gateway: {replicas: 0}
  # A gateway that serves the admin API, apart from the one that faces callers. It needs `admin-token` in `secrets`.
  admin: {replicas: 0}

# The volume for the audit files. It is left out if the audit role has `audit-mongo`.
auditVolume:
  size: 10Gi
  storageClassName: ""
  existingClaim: ""

resources:
  requests: {cpu: 100m, memory: 150Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}

# These need the Prometheus operator. The rules need the ServiceMonitor's labels.
monitoring:
  serviceMonitor: false
  rules: false
  # The labels by which your Prometheus selects the two.
  labels: {}
  # How Prometheus verifies Weir's certificate, if `tls` is set.
  tlsConfig: {}
