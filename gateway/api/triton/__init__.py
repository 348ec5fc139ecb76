"""Triton's HTTP generate extension, so that Triton's callers need to change only the port."""
