"""Turning a conversation into the prompt that one model's chat template makes of it."""
