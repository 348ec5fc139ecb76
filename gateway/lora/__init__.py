"""LoRA adapters: reading and checking their folders, and sending their weights to an engine."""
