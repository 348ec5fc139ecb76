"""The client side of Triton: its gRPC protocol, its replicas, and each backend's tensors."""
