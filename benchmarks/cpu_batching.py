"""Tokens a second from eight streams against one, on a running `triton-gateway demo`."""

import argparse
import statistics
import time

import httpx

TOKENS = 64


def tokens_per_second(url: str, streams: int) -> float:
    requests = [{"inputs": f"Story {n}: once upon a time"} for n in range(streams)]
    body = {"requests": requests, "max_tokens": TOKENS, "ignore_eos": True}
    start = time.perf_counter()
    results = httpx.post(f"{url}/generate", json=body, timeout=600).json()["results"]
    return sum(r["details"]["generated_tokens"] for r in results) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
    url = parser.parse_args().url
    runs = [(tokens_per_second(url, 1), tokens_per_second(url, 8)) for _ in range(3)]
    one, eight = map(statistics.median, zip(*runs, strict=True))
    print(f"1 stream: {one:.1f} tokens/s; 8 streams: {eight:.1f}; ratio {eight / one:.1f}")


if __name__ == "__main__":
    main()
