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
