"""`/generate` and `/generate_stream`, the API of Hugging Face's Text Generation Inference (TGI)."""
