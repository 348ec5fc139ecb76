"""What an operator sees: metrics, a log line for each request, and traces."""
