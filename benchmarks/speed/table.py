"""The table of benchmarks/README.md. Each figure is a median, beside its comparison in each run."""

import argparse
import statistics
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import beside_vllm
import turns
import uvloop
from load import TOOLS_TEMPLATE, Load, running
from sources import paced_triton

MANY_STOPS = tuple(
    f"{start}{n}:" for n in range(16) for start in ("\nUser", "</a", "##", " the end ")
)
SHORT = Load(streams=1000, tokens=8, sentences=32, spacing_s=0.004)
WITH_TOOLS = Load(route="/v1/chat/completions", has_tools=True)
SMG_PARSERS = ("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3")
FLAT_OUT = Load(tokens=512, spacing_s=0)  # For a source that never pauses between its steps.
# 16 at a time, and faster, so that a long stream takes 20 seconds and not 160.
FAST = Load(rate=400, spacing_s=256 / 400 / 16)
# Our loads, each next to the one that it is compared with, since a machine's speed drifts.
LOADS = {
    "generate": Load(route="/generate"),
    "completions": Load(),
    "chat": Load(route="/v1/chat/completions"),
    "responses": Load(route="/v1/responses"),
    "messages": Load(route="/v1/messages"),
    "no stops": Load(stops=()),
    "64 stops": Load(stops=MANY_STOPS),
    "256 tokens": replace(FAST, streams=500),
    "8,000 tokens": replace(FAST, streams=16, tokens=8000),
}
# The work, the figure, our run, the run to compare it with, and the bound on their ratio.
VLLM_ROWS = [
    ("real vLLM, 128 streams", "cpu_us_per_token", "on vLLM", "vllm serve", "at most 0.9"),
    ("128 streams at 50 tokens a second", "cpu_us_per_token", "ours", "smg", "at most 1.4"),
    ("", "delay_p50_ms", "ours", "smg", ""),
    ("", "delay_p99_ms", "ours", "smg", "at most 3"),
    ("the same, as chats with tools", "cpu_us_per_token", "ours tools", "smg tools", "at most 1.4"),
    (
        "no pause between steps",
        "tokens_per_s",
        "flat out",
        "ours, a response a token",
        "at least 4",
    ),
    ("long chats", "cpu_ms_per_turn", "ours chats", "smg chats", "at most 0.85"),
    ("short requests", "cpu_us_per_request", "ours short", "smg short", "at most 1.5"),
]
ENGINE_ROWS = [
    ("long chats", "cpu_ms_per_turn", "ours chats", "smg chats", "at most 1"),
    ("", "forward_p50_ms", "ours chats", "smg chats", "at most 1"),
    ("", "cached_percent", "ours chats", "smg chats", "at least 0.97"),
    ("", "busiest_percent", "ours chats", "smg chats", "ours at most 150"),
    ("with `--workers 2`", "cached_percent", "two workers", "smg chats", "at least 0.97"),
    (
        "with one system prompt",
        "cached_percent",
        "ours one system",
        "smg one system",
        "at least 0.97",
    ),
    ("with `--routing least-busy`", "cached_percent", "least busy", "smg chats", ""),
    ("128 streams at 50 tokens a second", "cpu_us_per_token", "ours", "smg", "at most 2.2"),
    ("", "delay_p50_ms", "ours", "smg", "at most 4"),
    ("", "delay_p99_ms", "ours", "smg", "at most 8"),
    ("", "tokens_per_s", "ours", "smg", "at least 0.97"),
    ("a bare relay in our place", "cpu_us_per_token", "relay", "smg", ""),
    ("`/generate`", "cpu_us_per_token", "generate", "completions", "at most 1.15"),
    ("chat", "cpu_us_per_token", "chat", "completions", "at most 1.15"),
    ("Responses", "cpu_us_per_token", "responses", "chat", "at most 1.25"),
    ("Messages", "cpu_us_per_token", "messages", "chat", "at most 1.25"),
    ("streams of 8,000 tokens", "cpu_us_per_token", "8,000 tokens", "256 tokens", "at most 1.1"),
    ("64 stops", "cpu_us_per_token", "64 stops", "no stops", "at most 1.2"),
    ("twice a saturating load", "tokens_per_s", "overloaded", "saturated", "at least 1"),
    ("", "peak_mb", "overloaded", "saturated", ""),
    ("short requests", "cpu_us_per_request", "ours short", "smg short", "at most 1.5"),
    ("start to first stream", "ready_s", "ours", "smg", ""),
    ("idle", "idle_mb", "ours", "smg", ""),
]
UNITS = {
    "cpu_ms_per_turn": "CPU a turn, ms",
    "forward_p50_ms": "median time until Triton has the prompt, ms",
    "cached_percent": "prompt tokens found in the cache, %",
    "busiest_percent": "busiest replica, % of the mean",
    "cpu_us_per_token": "CPU a token, µs",
    "cpu_us_per_request": "CPU a request, µs",
    "delay_p50_ms": "median delay, ms",
    "delay_p99_ms": "p99 delay, ms",
    "tokens_per_s": "tokens a second",
    "peak_mb": "peak memory, MB",
    "idle_mb": "memory, MB",
    "ready_s": "seconds",
}


Run = dict[str, dict[str, float]]


async def on_our_model(executable: str, order: int) -> Run:
    """`order` is 1 or -1, so that neither side of a comparison always goes first."""
    run = {}
    chats = {"ours": partial(turns.measure, executable, source=paced_triton)}
    chats["smg"] = partial(turns.measure, "smg")
    for side in list(chats)[::order]:
        run[f"{side} chats"] = await chats[side]()
    async with (
        running("smg", [*TOOLS_TEMPLATE, *SMG_PARSERS]) as smg,
        running(executable, TOOLS_TEMPLATE, [paced_triton]) as ours,
    ):
        for name, load in [("", Load()), (" tools", WITH_TOOLS), (" short", SHORT)]:
            for side, gateway in [("ours", ours), ("smg", smg)][::order]:
                run[side + name] = asdict(await gateway.measure(load))
    for name, is_per_token in [("flat out", False), ("ours, a response a token", True)][::order]:
        source = partial(paced_triton, step_s=0, response_per_token=is_per_token)
        async with running(executable, kinds=[source]) as ours:
            run[name] = asdict(await ours.measure(FLAT_OUT))
    return run


async def on_the_engine(executable: str, order: int) -> Run:
    run = {}
    for side, gateway in [("ours", executable), ("smg", "smg")][::order]:
        run[f"{side} chats"] = await turns.measure(gateway)
        run[f"{side} one system"] = await turns.measure(gateway, systems=1)
    run["two workers"] = await turns.measure(executable, "--workers", "2")
    run["least busy"] = await turns.measure(executable, "--routing", "least-busy")
    async with (
        running("smg") as smg,
        # On a fast core, twice the saturating load is more streams than the default allows.
        running(executable, ["--max-streams", "10000"]) as ours,
        running("relay") as relay,
    ):
        for name, gateway in [("ours", ours), ("smg", smg), ("relay", relay)][::order]:
            start = {"ready_s": gateway.ready_s, "idle_mb": gateway.idle_mb}
            run[name] = asdict(await gateway.measure(Load())) | start
        for name, gateway in [("ours short", ours), ("smg short", smg)][::order]:
            run[name] = asdict(await gateway.measure(SHORT))
        for name, load in list(LOADS.items())[::order]:
            run[name] = asdict(await ours.measure(load))
        # A token costs less on a full core, so a margin is needed to be sure of filling it.
        saturating = round(1.5e6 / run["ours"]["cpu_us_per_token"] / 50)
        run["saturated"] = asdict(await ours.measure(Load(streams=saturating)))
        run["overloaded"] = asdict(await ours.measure(Load(streams=2 * saturating)))
    async with running(executable) as fresh:
        many = await fresh.measure(Load(streams=1000, rate=5, tokens=30))
        run["many"] = {"kb_per_stream": many.peak_mb - fresh.idle_mb}
    return run


def chart(bars: dict[str, float]) -> str:
    scale, parts = 380 / max(bars.values()), []
    for row, (name, value) in enumerate(bars.items()):
        y, colour = 34 + 28 * row, "#8a938b" if "gateway" not in name else "#4c9a3f"
        parts.append(f'<text x="190" y="{y + 14}" text-anchor="end">{name}</text>')
        parts.append(
            f'<rect x="200" y="{y}" width="{value * scale:.0f}" height="19" fill="{colour}"/>'
        )
        parts.append(f'<text x="{206 + value * scale:.0f}" y="{y + 14}">{value:.0f}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="630" height="{42 + 28 * len(bars)}"'
    head += (
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>'
    )
    title = '<text x="200" y="22" font-weight="bold">CPU a token at 128 streams, in µs</text>'
    return "\n".join([head, title, *parts, "</svg>\n"])


def median(runs: list[Run], name: str, figure: str) -> float:
    return statistics.median(run[name][figure] for run in runs)


def verdict(bound: str, ours: float, ratio: float) -> str:
    """A row's bound, marked if it is missed. It is on the ratio, unless it starts with "ours"."""
    if not bound:
        return ""
    value, limit = ours if bound.startswith("ours") else ratio, float(bound.split()[-1])
    holds = value <= limit if "at most" in bound else value >= limit
    return bound if holds else f"{bound}: **missed**"


def print_table(rows: list[tuple[str, ...]], runs: list[Run]) -> None:
    print("\n| work | figure | ours | against | ratio | bound |\n|---|---|---|---|---|---|")
    for work, figure, ours, other, bound in rows:
        ratios = [run[ours][figure] / run[other][figure] for run in runs]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        bound = verdict(bound, median(runs, ours, figure), statistics.median(ratios))
        against = "smg" if other.startswith("smg") else other
        cells = f"{median(runs, ours, figure):,.1f} | {median(runs, other, figure):,.1f}"
        print(f"| {work} | {UNITS[figure]} | {cells} ({against}) | {ratio} | {bound} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="the path of triton-gateway")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    orders = [(-1) ** n for n in range(args.runs)]
    real = uvloop.run(beside_vllm.measure(args.executable, orders))
    paced = [uvloop.run(on_our_model(args.executable, order)) for order in orders]
    print_table(VLLM_ROWS, [one | other for one, other in zip(real, paced, strict=True)])
    engine = [uvloop.run(on_the_engine(args.executable, order)) for order in orders]
    print_table(ENGINE_ROWS, engine)
    memory = median(engine, "many", "kb_per_stream")
    print(f"| 1,000 streams at 5 a second | memory a stream, kB | {memory:.0f} | | | under 200 |")
    if args.chart:
        bars = {
            "smg, on the bare pacer": (paced, "smg"),
            "gateway, on vllm_tokens": (paced, "ours"),
            "gateway, on the bare pacer": (engine, "ours"),
            "Triton, model and gateway": (real, "on vLLM"),
            "vllm serve": (real, "vllm serve"),
        }
        costs = {label: median(*bar, "cpu_us_per_token") for label, bar in bars.items()}
        args.chart.write_text(chart(costs))


if __name__ == "__main__":
    main()
