{{- if not (or .Values.model .Values.triton.address .Values.config .Values.configSecret) }}
{{- fail "Give the model with --set model=ORG/MODEL, or your own Triton with --set triton.address=HOST:PORT." }}
{{- end }}
{{- if and .Values.config .Values.configSecret }}
{{- fail "Give either config or configSecret, and not both." }}
{{- end }}
{{- $name := include "name" (list . "gateway") }}
{{- $labels := include "labels" (list . "gateway") }}
{{- $config := .Values.config | default "" }}
{{- if not (kindIs "string" $config) }}
{{- fail "config must be the text of a TOML file, as in --set-file config=gateway.toml." }}
{{- end }}
{{- $env := dict "GATEWAY_CONFIG" "/config/gateway.toml" "GATEWAY_PORT" 8080 "GATEWAY_METRICS_PORT" 9090 "GATEWAY_SHUTDOWN_GRACE" 100 "GATEWAY_LOG_FORMAT" "json" }}
{{- if include "runsTriton" . }}
{{- $_ := set $env "GATEWAY_TRITON" (printf "%s:8001" (include "name" (list . "triton"))) }}
{{- $_ := set $env "GATEWAY_MODEL" "vllm_tokens" }}
{{- else if .Values.triton.address }}
{{- $_ := set $env "GATEWAY_TRITON" .Values.triton.address }}
{{- $_ := set $env "GATEWAY_TOKENIZER" (.Values.model | default "") }}
{{- end }}
{{- $env = mergeOverwrite $env (.Values.env | default dict) }}
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  replicas: {{ toJson .Values.replicas }}
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        # The gateway reloads its config file by itself, but reads these only as it starts.
        checksum/start: {{ list .Values.model .Values.triton.options .Values.redis | toJson | sha256sum | quote }}
    spec:
      # Longer than the preStop pause plus GATEWAY_SHUTDOWN_GRACE.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: { fsGroup: 10001 }
      containers:
        - name: gateway
          image: {{ quote .Values.image }}
          args: [serve]
          env:
            {{- range $variable, $value := $env }}
            {{- if not (kindIs "invalid" $value) }}
            - { name: {{ quote $variable }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }} }
            {{- end }}
            {{- end }}
            {{- if or .Values.redis.enabled .Values.redis.url }}
            {{- range list "limits" "response" }}
            {{- $variable := printf "GATEWAY_%s_STORE" (upper .) }}
            {{- /* A variable beats the file, so it is left out if `config` sets that store. */}}
            {{- if not (or (hasKey $env $variable) (regexMatch (printf `(?m)^[\x{FEFF}\s"']*%s[_-]store["']?\s*=` .) $config)) }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: { name: {{ include "name" (list $ "redis") }}, key: url }
            {{- end }}
            {{- end }}
            {{- end }}
            {{- include "hfToken" . | indent 12 }}
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          # No probe asks /health. While Triton is down the pod stays in its Service, so that
          # clients get a 503 with the reason, and not a refused connection.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until every node has heard that the pod is leaving.
            preStop:
              exec: { command: [sleep, "5"] }
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "unprivileged" . | nindent 12 }}
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: cache, mountPath: /home/gateway/.cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          secret: { secretName: {{ .Values.configSecret | default $name | quote }} }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
{{- if not .Values.configSecret }}
---
apiVersion: v1
kind: Secret
metadata: { name: {{ $name }}, labels: {{ $labels }} }
data:
  gateway.toml: {{ b64enc $config | quote }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  selector: {{ $labels }}
  ports:
    - { name: http, port: 8080, targetPort: http }
---
# The metrics name every key, so their port is kept out of the clients' Service.
apiVersion: v1
kind: Service
metadata: { name: {{ include "name" (list . "metrics") }}, labels: {{ $labels }} }
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports:
    - { name: metrics, port: 9090, targetPort: metrics }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  maxUnavailable: 1
  selector: { matchLabels: {{ $labels }} }
