"""Running requests: a generation, its legs and their failover, batches, and admission control."""
