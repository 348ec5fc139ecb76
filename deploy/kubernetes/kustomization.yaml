apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - services.yaml
  - scaling.yaml
images:
  # Build it from the Dockerfile, push it to your registry, and name it here.
  - name: triton-gateway
    newTag: 0.1.0
configMapGenerator:
  - name: triton-gateway
    literals:
      - GATEWAY_TRITON=triton-replicas:8001
      - GATEWAY_TOKENIZER=HuggingFaceTB/SmolLM2-135M-Instruct
      - GATEWAY_SHUTDOWN_GRACE=100
      - GATEWAY_METRICS_PORT=9090
      - GATEWAY_LOG_FORMAT=json
