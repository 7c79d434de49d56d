{{- range $name, $role := include "weir.roles" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "weir.name" $ }}-{{ $name }}
  labels:
    {{- include "weir.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $name }}
spec:
  selector:
    {{- include "weir.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $name }}
  ports:
    {{- range $port, $number := $role.ports }}
    - {name: {{ $port }}, port: {{ $number }}, targetPort: {{ $port }}}
    {{- end }}
{{- end }}
