"""Checks of grammars and of guided output, run in subprocesses."""
