"""What every API shares: authentication, reading a body, running a reply, and errors."""
