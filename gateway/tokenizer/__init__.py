from gateway.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
