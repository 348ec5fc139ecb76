# Swaps the CPU Triton for NVIDIA's TensorRT-LLM image. It has not been run on a GPU.
#
#   ENGINE_DIR=/path/to/engine HF_MODEL=org/model \
#     docker compose -f docker-compose.yml -f deploy/compose.tensorrt-llm.yaml up
services:
  gateway:
    environment:
      GATEWAY_MODEL: tensorrt_llm
      GATEWAY_TOKENIZER: ${HF_MODEL:?set it to the hub name of the model that the engine was built from}
      GATEWAY_ENGINE_CONFIG: /engine/config.json
      GATEWAY_MAX_LOGITS_MIB: 0
    volumes:
      - &engine
        type: bind
        source: ${ENGINE_DIR:?set it to the folder that trtllm-build wrote}
        target: /engine
        read_only: true

  triton:
    build: !reset null
    environment: !reset null
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3}
    command: >-
      mpirun --allow-run-as-root -n 1
      tritonserver --model-repository=/models --disable-auto-complete-config
    volumes: !override
      - ./model_repository/tensorrt_llm:/models/tensorrt_llm:ro
      - *engine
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
