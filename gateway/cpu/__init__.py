"""The demo's backend: a CPU imitation of TensorRT-LLM's engine, hosted in a real Triton."""
