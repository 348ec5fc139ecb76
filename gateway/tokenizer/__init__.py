"""A model's tokenizer and its other small files, from a folder or from Hugging Face."""

from gateway.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
