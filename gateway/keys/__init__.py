"""API keys: who holds each, which models it may use, and its rate limits."""
