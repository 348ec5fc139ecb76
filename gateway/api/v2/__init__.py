"""Triton's own generate extension, so that its HTTP callers change only the port."""
