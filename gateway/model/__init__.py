"""What lives as long as the process: a served model, its token limits, and the registry."""
