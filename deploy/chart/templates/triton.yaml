{{- if include "runsTriton" . }}
{{- $name := include "name" (list . "triton") }}
{{- $labels := include "labels" (list . "triton") }}
{{- $options := mergeOverwrite (dict "model" .Values.model "tensor_parallel_size" (int .Values.triton.gpus)) (.Values.triton.options | default dict) }}
{{- /* --set makes a string of 0.9, where vLLM needs a number. Only a name can be such a string. */}}
{{- range $option, $value := $options }}
{{- if and (regexMatch `^\d*\.\d+$` (toString $value)) (not (regexMatch "(revision|name)$" $option)) }}
{{- $_ := set $options $option (float64 $value) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: { name: {{ $name }}, labels: {{ $labels }} }
data:
  model.json: {{ toJson $options | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  replicas: {{ toJson .Values.triton.replicas }}
  # An old pod goes first, since there may be no spare GPU for the new one.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
        checksum/options: {{ toJson $options | sha256sum | quote }}
    spec:
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.triton.nodeSelector }}
      tolerations: {{ toJson .Values.triton.tolerations }}
      initContainers:
        - name: init
          image: {{ quote .Values.image }}
          args: [init, /models, --force, --model-json, /options/model.json]
          securityContext: {{- include "unprivileged" . | nindent 12 }}
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: options, mountPath: /options }
      containers:
        - name: triton
          image: {{ quote .Values.triton.image }}
          args: [tritonserver, --model-repository=/models, --exit-timeout-secs=100]
          env:
            - { name: HF_HOME, value: /cache }
            {{- include "hfToken" . | indent 12 }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          # Triton listens only once the model has been downloaded and loaded. It exits by itself if
          # vLLM's engine dies.
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            timeoutSeconds: 5
          lifecycle:
            # The gateway needs a moment to see that this pod has left the Service.
            preStop:
              exec: { command: [sleep, "10"] }
          resources: {{ mergeOverwrite (dict "limits" (dict "nvidia.com/gpu" .Values.triton.gpus)) (.Values.triton.resources | default dict) | toJson }}
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: options, configMap: { name: {{ $name }} } }
        - { name: models, emptyDir: {} }
        - { name: cache, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
---
# Headless, so that the gateway sees each pod, and can return a chat to the one that has its cache.
apiVersion: v1
kind: Service
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
    - { name: metrics, port: 8002, targetPort: metrics }
{{- if .Values.networkPolicy.enabled }}
---
# Triton has no keys and no limits, so only the gateway may call it. Anyone may read its metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  podSelector: { matchLabels: {{ $labels }} }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: {{ include "labels" (list . "gateway") }} } }]
      ports: [{ port: 8001 }]
    - ports: [{ port: 8002 }]
{{- end }}
{{- end }}
