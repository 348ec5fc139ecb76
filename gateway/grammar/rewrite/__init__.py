"""Rewriting a caller's grammar into constructs that xgrammar is known to compile, and quickly.

vLLM and TensorRT-LLM compile grammars with xgrammar inside the step that all requests share, so
one grammar that fails there ends every stream. A list of bad constructs could never be complete.
Each grammar is therefore parsed and written anew, and none of the caller's syntax is passed on.
"""
