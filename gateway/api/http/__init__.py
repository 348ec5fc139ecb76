"""HTTP plumbing that every API shares: auth, body limits, replies, errors and middleware."""
