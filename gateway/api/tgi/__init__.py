"""`/generate` and its kin: a superset of Hugging Face's Text Generation Inference (TGI)."""
