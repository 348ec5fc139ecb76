"""The parts of the Triton model `vllm_tokens`. It imports nothing of the gateway."""
