{{- range $name, $role := include "weir.roles" . | fromYaml }}
{{- if gt (int $role.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "weir.name" $ }}-{{ $name }}
  labels:
    {{- include "weir.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "weir.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
{{- end }}
{{- end }}
