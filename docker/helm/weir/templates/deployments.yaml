{{- range $name, $role := include "weir.roles" . | fromYaml }}
{{- $scheme := $.Values.tls.secretName | empty | ternary "HTTP" "HTTPS" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "weir.name" $ }}-{{ $name }}
  labels:
    {{- include "weir.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $name }}
spec:
  replicas: {{ $role.replicas }}
  strategy:
    {{- if $role.writesFiles }}
    # Only one process may write the audit files. Events wait in their stream meanwhile.
    type: Recreate
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "weir.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
  template:
    metadata:
      labels:
        {{- include "weir.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $name }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      {{- if eq $name "gateway" }}
      terminationGracePeriodSeconds: 45
      {{- end }}
      # Kubernetes would add variables that begin with WEIR_, named after the Services.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $role.nodeSelector }}
      tolerations: {{ toJson $role.tolerations }}
      affinity: {{ toJson $role.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "weir.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $name }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weir
          image: {{ printf "%s:%s" $.Values.image.repository $.Values.image.tag | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [serve]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources: {{ toJson $role.resources }}
          ports:
            {{- range $port, $number := $role.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          env:
            {{- range $flag, $value := $role.settings }}
            - name: {{ include "weir.variable" $flag }}
              {{- /* Helm reads numbers as floats, and would print a million as 1e+06. */}}
              value: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}
            {{- end }}
            {{- range $flag, $_ := $role.secrets }}
            - name: {{ include "weir.variable" $flag }}{{ if not (include "weir.fileFlags" $ | splitList " " | has $flag) }}_FILE{{ end }}
              value: /secrets/{{ $flag }}
            {{- end }}
            {{- range $.Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- if eq $name "gateway" }}
          # Kubernetes goes on sending to a stopping pod until every node and load balancer has heard of it.
          lifecycle: {preStop: {sleep: {seconds: 15}}}
          {{- end }}
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- /* A gateway goes on answering without NATS, as on_unreachable says, so it must stay in its Service. */}}
            {{- if eq $name "gateway" }}
            tcpSocket: {port: api}
            {{- else }}
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 3
          # Whole volumes are mounted, because a subPath would not see a new policy or certificate.
          volumeMounts:
            - {name: policy, mountPath: /policy, readOnly: true}
            {{- if $role.secrets }}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- end }}
            {{- if $.Values.tls.secretName }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $role.writesFiles }}
            - {name: data, mountPath: /data}
            {{- end }}
      volumes:
        - name: policy
          configMap: {name: {{ include "weir.name" $ }}-policy}
        {{- if $role.secrets }}
        - name: secrets
          projected:
            sources:
              {{- range $flag, $secret := $role.secrets }}
              - secret:
                  name: {{ $secret.name | quote }}
                  items: [{key: {{ $secret.key | quote }}, path: {{ $flag }}}]
              {{- end }}
        {{- end }}
        {{- with $.Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if $role.writesFiles }}
        - name: data
          persistentVolumeClaim: {claimName: {{ $.Values.auditVolume.existingClaim | default (printf "%s-audit" (include "weir.name" $)) | quote }}}
        {{- end }}
{{- end }}
