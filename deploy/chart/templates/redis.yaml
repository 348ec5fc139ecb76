{{- $name := include "name" (list . "redis") }}
{{- $labels := include "labels" (list . "redis") }}
{{- if .Values.redis.url }}
apiVersion: v1
kind: Secret
metadata: { name: {{ $name }}, labels: {{ $labels }} }
data:
  url: {{ b64enc .Values.redis.url | quote }}
{{- else if .Values.redis.enabled }}
{{- $kept := dig "data" "password" "" (lookup "v1" "Secret" .Release.Namespace $name) | b64dec }}
{{- $password := .Values.redis.password | default $kept | default (randAlphaNum 32) | toString }}
apiVersion: v1
kind: Secret
metadata: { name: {{ $name }}, labels: {{ $labels }} }
data:
  password: {{ b64enc $password | quote }}
  url: {{ printf "redis://:%s@%s:6379" (urlquery $password | replace "+" "%20") $name | b64enc | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  strategy: { type: Recreate }
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        checksum/start: {{ toJson .Values.redis | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # Nothing is saved to disk, so a restart loses the counts and the stored responses.
          args: [--save, "", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: {{ $name }}, key: password }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
          resources:
            requests: { cpu: 100m, memory: 384Mi }
          securityContext: {{- include "unprivileged" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  selector: {{ $labels }}
  ports:
    - { name: redis, port: 6379, targetPort: redis }
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: {{ $name }}, labels: {{ $labels }} }
spec:
  podSelector: { matchLabels: {{ $labels }} }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: {{ include "labels" (list . "gateway") }} } }]
      ports: [{ port: 6379 }]
{{- end }}
{{- end }}
