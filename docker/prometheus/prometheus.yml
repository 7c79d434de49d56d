global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [rules.yml]

# These rules watch Weir from outside, so they need a way to on-call that does not go through it:
# alerting:
#   alertmanagers: [{static_configs: [{targets: ["alertmanager:9093"]}]}]

scrape_configs:
  - job_name: weir
    static_configs:
      - {targets: ["limiter-1:8480", "limiter-2:8480"], labels: {runs: limiter}}
      - {targets: ["broadcast:8480"], labels: {runs: broadcast}}
      - {targets: ["outbound:8480"], labels: {runs: outbound}}
      - {targets: ["gateway:8480"], labels: {runs: gateway}}
      - {targets: ["admin:8480"], labels: {runs: admin}}
      - {targets: ["audit:8480"], labels: {runs: audit}}
      - {targets: ["usage:8480"], labels: {runs: usage}}
      - {targets: ["alerts:8480"], labels: {runs: alerts}}
