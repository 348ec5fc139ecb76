"""`triton-gateway check`, which tests that a live deployment behaves as the gateway expects."""
