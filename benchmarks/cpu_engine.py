"""What batching and the prefix cache gain, on a running `triton-gateway demo`."""

import argparse
import secrets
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


def seconds_for_two_turns(url: str) -> tuple[float, float]:
    """The time to the first token of a chat of about 1,500 tokens, and then of its second turn."""
    story = f"{secrets.token_hex(4)} " + "Once upon a time there was a cat. " * 163
    messages, seconds = [{"role": "user", "content": story}], []
    for _ in range(2):
        body, start = {"messages": messages, "max_tokens": 1}, time.perf_counter()
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600).json()
        seconds.append(time.perf_counter() - start)
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "And then?"}]
    return seconds[0], seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
    url = parser.parse_args().url
    runs = [(tokens_per_second(url, 1), tokens_per_second(url, 8)) for _ in range(3)]
    one, eight = map(statistics.median, zip(*runs, strict=True))
    print(f"1 stream: {one:.1f} tokens/s; 8 streams: {eight:.1f}; ratio {eight / one:.1f}")
    runs = [seconds_for_two_turns(url) for _ in range(3)]
    first, second = map(statistics.median, zip(*runs, strict=True))
    print(f"first turn: {first:.2f} s; second turn: {second:.2f} s; ratio {second / first:.2f}")


if __name__ == "__main__":
    main()
