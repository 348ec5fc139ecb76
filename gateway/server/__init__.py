"""Running the process: sockets, the HTTP protocol, workers, the FastAPI app and shutdown."""
