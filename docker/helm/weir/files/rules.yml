# What Weir cannot page for itself. docs/operations.md says what to do about each.
groups:
  - name: weir
    rules:
      - alert: WeirRoleDown
        expr: max by (runs) (up{job="weir"}) == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "No Weir process runs the {{ $labels.runs }} role."}

      - alert: WeirReplicaDown
        expr: up{job="weir"} == 0 and on (runs) max by (runs) (up{job="weir"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is down, and its peers carry the load."}

      - alert: WeirCutOff
        expr: weir_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} runs, but cannot work. Its /ready says why."}

      - alert: WeirConsumerLagging
        expr: max by (consumer) (weir_consumer_lag_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.consumer }} consumer is {{ $value | humanizeDuration }} behind."}

      - alert: WeirAlertsLeaderless
        expr: max(weir_alerts_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No process counts events for alerts, so Weir pages nobody."}

      - alert: WeirPagesNotDelivered
        expr: max by (target) (weir_alert_target_failing) == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Weir's pages are not reaching {{ $labels.target }}."}

      - alert: WeirEventsDropped
        expr: sum(increase(weir_events_dropped_total[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Events were dropped, so the audit log has a gap."}

      - alert: WeirOverloaded
        expr: sum(rate(weir_decisions_total{result="overloaded"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Weir refuses checks that it has no room for."}

      - alert: WeirPolicyInvalid
        expr: min(weir_policy_valid) == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The policy file is wrong. An older policy is in force, and a restart would fail."}

      - alert: WeirCertificateExpiring
        expr: weir_tls_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The TLS certificate of {{ $labels.instance }} expires within 7 days, or has expired."}
