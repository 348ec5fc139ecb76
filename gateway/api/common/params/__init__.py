"""Request parameters that every API shares, and their validation."""
