"""A gateway for language models on NVIDIA Triton.

The public Python API is what `gateway.stream` lists in its `__all__`. The rest is internal.
"""

from importlib.metadata import version

__all__ = ["__version__"]
__version__ = version("triton-gateway")
