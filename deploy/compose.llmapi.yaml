# Swaps the CPU Triton for TensorRT-LLM's LLM-API model. It has not been run on a GPU.
services:
  gateway:
    environment:
      GATEWAY_MODEL: tensorrt_llm
      GATEWAY_TOKENIZER: ${HF_MODEL:?set it to the hub name of the model}

  triton:
    build: !reset null
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3}
    # A copy, so that our model.yaml can replace NVIDIA's. Auto-complete stays on: the model needs it.
    command:
      - sh
      - -c
      - >-
        mkdir -p /models/tensorrt_llm && cp -r /llmapi/. /models/tensorrt_llm
        && cp /model.yaml /models/tensorrt_llm/1/model.yaml
        && exec mpirun --allow-run-as-root -n 1 tritonserver --model-repository=/models
    environment: !override
      HF_HOME: /cache
      HF_TOKEN:
    configs:
      - source: model
        target: /model.yaml
    volumes: !override
      - weights:/cache
      - type: bind
        source: ${LLMAPI_DIR:?set it to triton_backend/all_models/llmapi/tensorrt_llm in TensorRT-LLM}
        target: /llmapi
        read_only: true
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
      model: ${HF_MODEL}
      backend: pytorch
      triton_config:
        max_batch_size: 0
        decoupled: true

volumes:
  weights:
