apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "weir.name" . }}-policy
  labels:
    {{- include "weir.labels" . | nindent 4 }}
data:
  {{- toYaml (dict "policy.yaml" .Values.policy) | nindent 2 }}
