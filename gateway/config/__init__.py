"""The settings: their declarations, loading them from flags and a file, and reloading it."""
