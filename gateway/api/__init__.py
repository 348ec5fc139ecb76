"""HTTP: the guards that all routes share, and one translator for each wire format."""
