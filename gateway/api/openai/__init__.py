"""OpenAI's API, with vLLM's names for its extensions."""
