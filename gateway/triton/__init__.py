"""Everything that knows Triton: its protocol, and each model's tensors."""
