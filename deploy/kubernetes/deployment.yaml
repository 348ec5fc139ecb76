apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-gateway
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: triton-gateway
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # Longer than the preStop pause plus GATEWAY_SHUTDOWN_GRACE.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: triton-gateway
          envFrom:
            - configMapRef: { name: triton-gateway }
            # GATEWAY_API_KEY, and HF_TOKEN for a gated tokenizer.
            - secretRef: { name: triton-gateway, optional: true }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # Requests go on arriving until every node has heard that the pod is leaving.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 512Mi }
            # One worker's worst case at the default settings: see docs/operations.md#memory.
            limits: { memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /home/gateway/.cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
