{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "name" (list . "gateway") }}
{{- $labels := mergeOverwrite (include "labels" (list . "gateway") | fromJson) .Values.serviceMonitor.labels | toJson }}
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
