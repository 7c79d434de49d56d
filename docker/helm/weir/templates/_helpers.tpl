{{/* The start of every object's name. It leaves room for a role's name within 63 characters. */}}
{{- define "weir.name" -}}
{{- contains "weir" .Release.Name | ternary .Release.Name (printf "%s-weir" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "weir.selector" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "weir.labels" -}}
{{ include "weir.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/*
"weir.roles" gives, as YAML, each role that runs, with its own values laid over those for every role.
Its `settings` and `secrets` then hold every flag that the role is given, and `ports` every port.
*/}}
{{- define "weir.roles" -}}
{{- $roles := dict }}
{{- range $name, $own := .Values.roles }}
{{- if $own.replicas }}
  {{- $role := mergeOverwrite (deepCopy (pick $.Values "settings" "secrets" "resources" "nodeSelector" "tolerations" "affinity")) (deepCopy $own) }}
  {{- $flags := dict "roles" $name "http" ":8480" "data" "/data" "policy" "/policy/policy.yaml" "nats" $.Values.nats.url "replicas" $.Values.nats.replicas }}
  {{- $ports := dict "http" 8480 }}
  {{- if $.Values.tls.secretName }}
    {{- $flags = merge $flags (dict "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key") }}
  {{- end }}

  {{- if eq $name "limiter" }}
    {{- $flags = merge $flags (dict "redis" $.Values.redis.url "redis-mode" $.Values.redis.mode) }}
    {{- if not (or $.Values.redis.url $role.secrets.redis $role.settings.redis) }}
      {{- fail "set redis.url, or secrets.redis for a URL with a password" }}
    {{- end }}
  {{- else }}
    {{- $_ := set $role "secrets" (omit $role.secrets "redis") }}
  {{- end }}
  {{- if not (or $.Values.nats.url $role.secrets.nats $role.settings.nats) }}
    {{- fail "set nats.url, or secrets.nats for a URL with a password" }}
  {{- end }}

  {{- if eq $name "gateway" }}
    {{- $flags = merge $flags (dict "gateway" ":8470" "gateway-grpc" ":8471") }}
    {{- $ports = merge $ports (dict "api" 8470 "grpc" 8471) }}
    {{- $hasApp := or $role.settings.upstream $role.secrets.upstream }}
    {{- range (fromYaml $.Values.policy).gateway | default dict | dig "routes" list }}
      {{- $hasApp = or $hasApp (and (kindIs "map" .) .upstream) }}
    {{- end }}
    {{- if $hasApp }}
      {{- $_ := set $flags "proxy" ":8472" }}
      {{- $_ := set $ports "proxy" 8472 }}
    {{- end }}
  {{- end }}

  {{- if eq $name "admin" }}
    {{- $flags = mergeOverwrite $flags (dict "roles" "gateway" "gateway" ":8473") }}
    {{- $ports = merge $ports (dict "admin" 8473) }}
    {{- if not (get $role.secrets "admin-token") }}
      {{- fail "roles.admin needs admin-token in its secrets" }}
    {{- end }}
  {{- else }}
    {{- $_ := set $role "secrets" (omit $role.secrets "admin-token") }}
  {{- end }}

  {{- $flags = mergeOverwrite $flags $role.settings }}
  {{- range $flag, $_ := $role.secrets }}
    {{- $_ := unset $flags $flag }}
  {{- end }}
  {{- $writesFiles := and (eq $name "audit") (not (or (get $flags "audit-mongo") (get $role.secrets "audit-mongo"))) }}
  {{- if and $writesFiles (gt (int $own.replicas) 1) }}
    {{- fail "roles.audit.replicas: only one replica can write the audit files; more need audit-mongo" }}
  {{- end }}
  {{- $_ := set $role "settings" $flags }}
  {{- $_ := set $role "ports" $ports }}
  {{- $_ := set $role "writesFiles" $writesFiles }}
  {{- $_ := set $roles $name $role }}
{{- end }}
{{- end }}
{{- toYaml $roles }}
{{- end }}

{{/* The variable of a flag. */}}
{{- define "weir.variable" -}}
WEIR_{{ . | upper | replace "-" "_" }}
{{- end }}

{{/* These flags name a file themselves, so they are given a secret's path rather than what it holds. */}}
{{- define "weir.fileFlags" -}}
policy tls-cert tls-key nats-creds nats-ca nats-cert nats-key redis-ca redis-cert redis-key
{{- end }}
