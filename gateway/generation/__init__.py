"""What lives for one request: its generations, their failover, and admission control."""
