# Swaps the CPU Triton for NVIDIA's vLLM image. It has not been run on a GPU.
services:
  gateway:
    environment:
      GATEWAY_MODEL: vllm_model
      GATEWAY_TOKENIZER: ${HF_MODEL:?set it to the hub name of the model}

  triton:
    build: !reset null
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-vllm-python-py3}
    # Auto-complete stays on, because the backend declares its own tensors.
    # The health check unloads a dead engine, which needs explicit model control.
    command: tritonserver --model-repository=/models --model-control-mode=explicit --load-model=*
    environment: !override
      HF_HOME: /cache
      HF_TOKEN:
    configs:
      - source: config
        target: /models/vllm_model/config.pbtxt
      - source: model
        target: /models/vllm_model/1/model.json
    volumes: !override
      - weights:/cache
    shm_size: 2g
    ulimits:
      memlock: -1
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

configs:
  config:
    content: |
      backend: "vllm"
      instance_group [ { count: 1 kind: KIND_MODEL } ]
      parameters { key: "ENABLE_VLLM_HEALTH_CHECK" value { string_value: "true" } }
  model:
    # With the default guide backend, "auto", a grammar from another caller can kill the engine.
    # With free whitespace in JSON, a model can write it until the token limit.
    content: |
      {
        "model": "${HF_MODEL}",
        "gpu_memory_utilization": 0.9,
        "structured_outputs_config": {"backend": "guidance", "disable_any_whitespace": true}
      }

volumes:
  weights:
