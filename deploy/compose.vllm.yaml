# Swaps the CPU Triton for NVIDIA's vLLM image, with the model vllm_tokens. It has not been run.
services:
  gateway:
    # The model tells the gateway its tokenizer and its limits.
    environment: !override
      GATEWAY_TRITON: triton:8001
      GATEWAY_MODEL: vllm_tokens

  triton:
    build: !reset null
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.09-vllm-python-py3}
    command: tritonserver --model-repository=/models
    environment: !override
      HF_HOME: /cache
      HF_TOKEN:
    configs:
      - source: model
        target: /models/vllm_tokens/1/model.json
    volumes: !override
      - weights:/cache
      # The model's folder is mounted in parts, so that model.json can go beside them.
      - ./model_repository/vllm_tokens/config.pbtxt:/models/vllm_tokens/config.pbtxt:ro
      - ./model_repository/vllm_tokens/1/model.py:/models/vllm_tokens/1/model.py:ro
      - ./model_repository/vllm_tokens/1/vllm_tokens:/models/vllm_tokens/1/vllm_tokens:ro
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
  model:
    content: |
      {"model": "${HF_MODEL:?set it to the hub name of the model}", "gpu_memory_utilization": 0.9}

volumes:
  weights:
