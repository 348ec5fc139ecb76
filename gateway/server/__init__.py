"""Running the process: sockets, workers, the FastAPI app and graceful shutdown."""
