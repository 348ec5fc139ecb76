"""OpenAI's completions and chat APIs, with vLLM's names for the extensions."""
