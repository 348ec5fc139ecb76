"""A stand-in for TensorRT-LLM's engine that runs on the CPU, and the real Triton that hosts it."""
