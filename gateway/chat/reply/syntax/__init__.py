"""The incremental reader, and the pieces of tool-call syntax that model families share."""
