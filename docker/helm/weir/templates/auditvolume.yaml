{{- if and (include "weir.roles" . | fromYaml | dig "audit" "writesFiles" false) (not .Values.auditVolume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "weir.name" . }}-audit
  labels:
    {{- include "weir.labels" . | nindent 4 }}
  annotations:
    # The audit log outlives the release.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.auditVolume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.auditVolume.size | quote }}}
{{- end }}
