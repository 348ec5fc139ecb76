# Swaps the CPU Triton for TensorRT-LLM's LLM-API model. It has not been run on a GPU.
services:
  gateway:
    environment:
      GATEWAY_MODEL: tensorrt_llm
      GATEWAY_TOKENIZER: ${HF_MODEL:?set it to the hub name of the model}
      GATEWAY_LLMAPI_STREAMING_FIXED: "true"

  triton:
    build: !reset null
    image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3}
    # NVIDIA's model is copied from LLMAPI_DIR if that is set, or else from the image, and gets our
    # model.yaml. Up to 1.2.1 it passes `streaming` in the wrong position, which sed corrects; grep
    # then stops the start unless the model has the fix. The image's TensorRT-LLM may need a newer
    # openai package to import. Auto-complete stays on, because the model needs it.
    command:
      - sh
      - -c
      - >-
        source=/llmapi; test -f /llmapi/config.pbtxt || source=/app/all_models/llmapi/tensorrt_llm;
        mkdir -p /models/tensorrt_llm && cp -r $$source/. /models/tensorrt_llm
        && cp /model.yaml /models/tensorrt_llm/1/model.yaml
        && sed -i 's/sampling_params), streaming)/sampling_params), streaming=streaming)/'
        /models/tensorrt_llm/1/model.py
        && grep -qE 'streaming=streaming|lora_id' /models/tensorrt_llm/1/model.py
        && pip install --upgrade openai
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
        source: ${LLMAPI_DIR:-./deploy} # The default has no model, so the image's is used.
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
