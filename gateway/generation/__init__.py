"""The one path that every request takes, from a checked `Request` to its events."""
