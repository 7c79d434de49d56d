{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "weir.name" . }}
  labels: {{ merge (include "weir.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "weir.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: 10s
      {{- if .Values.tls.secretName }}
      scheme: https
      tlsConfig: {{ toJson .Values.monitoring.tlsConfig }}
      {{- end }}
      # The rules go by these two labels.
      relabelings:
        - {targetLabel: job, replacement: weir}
        - {targetLabel: runs, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
      # The operator would put the Service's name in place of Weir's own label "service".
      honorLabels: true
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "weir.name" . }}
  labels: {{ merge (include "weir.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
spec:
  groups:
    {{- (.Files.Get "files/rules.yml" | fromYaml).groups | toYaml | nindent 4 }}
    # A pod that is gone is no longer scraped, so the rule above cannot see that it is down.
    - name: weir-pods
      rules:
        {{- range $name, $_ := include "weir.roles" . | fromYaml }}
        - alert: WeirRoleDown
          expr: absent(up{job="weir", runs="{{ $name }}", namespace="{{ $.Release.Namespace }}"})
          for: 2m
          labels: {severity: critical}
          annotations: {summary: "No Weir pod runs the {{ $name }} role."}
        {{- end }}
{{- end }}
