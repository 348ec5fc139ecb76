"""Running generations on the backend, with failover, batches and admission control."""
