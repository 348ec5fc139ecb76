{{/* The name of a part. It takes a list of the root context and the part. */}}
{{- define "name" -}}
{{ (first .).Release.Name | trunc 50 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{/* The labels of a part, on one line. It takes the same list. */}}
{{- define "labels" -}}
{{ dict "app.kubernetes.io/name" "triton-gateway" "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}

{{/* "true" if the chart runs Triton itself. */}}
{{- define "runsTriton" -}}
{{ if and .Values.model (not .Values.triton.address) }}true{{ end }}
{{- end }}

{{- define "hfToken" -}}
{{- if .Values.hfTokenSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: { name: {{ quote .Values.hfTokenSecret }}, key: HF_TOKEN }
{{- end }}
{{- end }}

{{- define "unprivileged" -}}
runAsNonRoot: true
runAsUser: 10001
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
seccompProfile: { type: RuntimeDefault }
{{- end }}
