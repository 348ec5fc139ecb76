"""Grammars for structured output: compiling them, making them safe to send, and checking output."""
