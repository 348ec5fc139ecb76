{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "name" (list . "gateway") }}
{{- $labels := include "labels" (list . "gateway") | fromJson }}
{{- range $label, $value := .Values.serviceMonitor.labels }}
{{- $_ := set $labels $label (toString $value) }}
{{- end }}
{{- $labels = toJson $labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  # This selects the Services of both the gateway and Triton.
  selector:
    matchLabels: {{ omit (include "labels" (list . "") | fromJson) "app.kubernetes.io/component" | toJson }}
  endpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
