"""LoRA adapters: reading their folders as the two tensors that TensorRT-LLM's engine takes."""
