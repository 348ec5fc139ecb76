"""The served models, which are loaded once at start: their token limits, and lookup by name."""
