apiVersion: v1
kind: Service
metadata:
  name: triton-gateway
spec:
  selector:
    app.kubernetes.io/name: triton-gateway
  ports:
    - { name: http, port: 8080, targetPort: http }
---
# Headless, so that the gateway sees each Triton pod and can choose the least busy.
apiVersion: v1
kind: Service
metadata:
  name: triton-replicas
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: triton
  ports:
    - { name: grpc, port: 8001 }
