"""`python -m gateway`, which is the same as the `triton-gateway` command."""

from gateway.cli import main

if __name__ == "__main__":
    main()
