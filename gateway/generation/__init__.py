"""Running requests: one generation, its failover, batches, and admission control."""
