# promtool test rules rules_test.yml
rule_files: [rules.yml]
tests:
  - name: one limiter stops, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="weir", runs="limiter", instance="a"}', values: 1 0x10}
      - {series: 'up{job="weir", runs="limiter", instance="b"}', values: 1x5 0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: WeirRoleDown}
      - eval_time: 4m
        alertname: WeirReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: weir, runs: limiter, instance: a}
            exp_annotations: {summary: "a is down, and its peers carry the load."}
      - {eval_time: 8m, alertname: WeirReplicaDown}
      - eval_time: 8m
        alertname: WeirRoleDown
        exp_alerts:
          - exp_labels: {severity: critical, runs: limiter}
            exp_annotations: {summary: No Weir process runs the limiter role.}

  - name: one consumer falls behind
    interval: 1m
    input_series:
      - {series: 'weir_consumer_lag_seconds{consumer="audit"}', values: 0+60x10}
      - {series: 'weir_consumer_lag_seconds{consumer="alerts"}', values: 60x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: WeirConsumerLagging}
      - eval_time: 4m
        alertname: WeirConsumerLagging
        exp_alerts:
          - exp_labels: {severity: warning, consumer: audit}
            exp_annotations: {summary: The audit consumer is 4m 0s behind.}

  - name: an on-call target takes no pages from the process that holds its queue
    interval: 1m
    input_series:
      - {series: 'weir_alert_target_failing{target="pagerduty", instance="a"}', values: 0 1x5}
      - {series: 'weir_alert_target_failing{target="pagerduty", instance="b"}', values: 0x6}
      - {series: 'weir_alert_target_failing{target="slack", instance="a"}', values: 0x6}
    alert_rule_test:
      - {eval_time: 1m, alertname: WeirPagesNotDelivered}
      - eval_time: 2m
        alertname: WeirPagesNotDelivered
        exp_alerts:
          - exp_labels: {severity: critical, target: pagerduty}
            exp_annotations: {summary: "Weir's pages are not reaching pagerduty."}

  - name: of two certificates that come within 7 days of their end, one is renewed
    interval: 1m
    input_series:
      - {series: 'weir_tls_certificate_expiry_timestamp_seconds{instance="a"}', values: 605400x30}
      - {series: 'weir_tls_certificate_expiry_timestamp_seconds{instance="b"}', values: 605400x14 7776000x15}
    alert_rule_test:
      - {eval_time: 15m, alertname: WeirCertificateExpiring}
      - eval_time: 25m
        alertname: WeirCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The TLS certificate of a expires within 7 days, or has expired."}
