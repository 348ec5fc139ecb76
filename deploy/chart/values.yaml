# The model's name on Hugging Face. With triton.address, it names only the tokenizer.
model: ""
# A Secret with the key HF_TOKEN, for a gated model.
hfTokenSecret: ""
imagePullSecrets: []

# No image is published: build the Dockerfile, push it to your registry, and name it here.
image: triton-gateway:0.2.0
replicas: 2
resources:
  requests: { cpu: "1", memory: 512Mi }
  # One worker's worst case at the default settings: see docs/operations.md#memory.
  limits: { memory: 6Gi }

# The gateway's config file, with its [[keys]]: `--set-file config=gateway.toml`. It goes in a Secret.
config: ""
# Or else the name of a Secret of your own, with the key gateway.toml.
configSecret: ""
# More variables for the gateway, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

triton:
  # HOST:PORT of a Triton that is already there, best as a headless Service. The chart then runs none.
  address: ""
  image: nvcr.io/nvidia/tritonserver:26.09-vllm-python-py3
  # Set this to null if an autoscaler owns the number.
  replicas: 1
  gpus: 1
  # vLLM's options for model.json, such as max_model_len.
  options: {}
  # Request the CPU and memory that your model needs, or its pod is the first to be evicted.
  resources: {}
  nodeSelector: {}
  tolerations: []

# Keys' per-minute counts and stored responses, for all of the gateway's pods.
redis:
  enabled: true
  image: valkey/valkey:8-alpine
  # Made up at install, and kept at upgrades. Set it if your tool runs `helm template`.
  password: ""
  # The URL of a Redis of your own. The chart then runs none.
  url: ""

networkPolicy:
  enabled: true

# For the Prometheus Operator: ServiceMonitors, and the alerts as a PrometheusRule.
serviceMonitor:
  enabled: false
  labels: {}
