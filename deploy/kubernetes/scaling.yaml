apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-gateway
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: triton-gateway }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    # A worker uses one core at most, and its delay rises well before that is full.
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-gateway
