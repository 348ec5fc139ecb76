"""A streaming HTTP gateway for language models on NVIDIA Triton.

The public Python API is what `gateway.stream` and `gateway.guides` list in their `__all__`.
"""

from importlib.metadata import version

__all__ = ["__version__"]
__version__ = version("triton-gateway")
