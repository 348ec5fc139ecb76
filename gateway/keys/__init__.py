"""API keys: who holds one, which models it opens, and how much it may use."""
