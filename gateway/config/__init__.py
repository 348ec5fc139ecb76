"""The gateway's settings: declaring them, loading them, and reloading the config file."""
