"""The served models: loading them, their token limits and prompts, and lookup by name."""
