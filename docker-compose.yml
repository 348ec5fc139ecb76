# The gateway beside a real Triton on the CPU. For a GPU, see deploy/compose.tensorrt-llm.yaml.
services:
  gateway:
    build:
      context: .
      target: gateway
    environment:
      GATEWAY_TRITON: triton:8001
      GATEWAY_MODEL: cpu_llm
      GATEWAY_MAX_LOGITS_MIB: 256
      GATEWAY_TOKENIZER: ${HF_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HF_TOKEN:
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - models:/home/gateway/.cache/huggingface
    depends_on:
      - triton
    # Longer than --shutdown-grace. Compose would kill the open streams after 10 seconds.
    stop_grace_period: 30s
    restart: unless-stopped

  triton:
    build:
      context: .
      target: cpu-triton
      args:
        PIP_EXTRA_INDEX_URL:
    environment:
      GATEWAY_CPU_HF_MODEL: ${HF_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HF_TOKEN:
    volumes:
      - models:/home/gateway/.cache/huggingface
    shm_size: 1g
    restart: unless-stopped

volumes:
  models:
