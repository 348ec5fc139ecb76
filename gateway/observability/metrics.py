"""Prometheus metrics. No label takes a client's text."""

import collections
import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # Where several workers keep their values.
REGISTRY = prometheus.CollectorRegistry()
SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class BulkHistogram(Histogram):
    def observe_all(self, amounts: Sequence[float]) -> None:
        """As `observe` for each, which takes two locks and with several workers writes a file."""
        self._sum.inc(sum(amounts))
        buckets = map(partial(bisect_left, self._upper_bounds), amounts)
        for bucket, count in collections.Counter(buckets).items():
            self._buckets[bucket].inc(count)


def _counter(name: str, about: str, *labels: str) -> Counter:
    return Counter(f"gateway_{name}", about, labels or ["model"], registry=REGISTRY)


def _histogram(name: str, about: str) -> BulkHistogram:
    return BulkHistogram(f"gateway_{name}", about, ["model"], buckets=SECONDS, registry=REGISTRY)


REQUESTS = _counter("requests", "Generations, and refused calls.", "route", "ending")
INPUT_TOKENS = _counter("input_tokens", "Tokens of prompts.")
OUTPUT_TOKENS = _counter("output_tokens", "Tokens generated.")
HELD_TOKENS = _counter("held_tokens", "Tokens that released no text when they came.")
STOP_OVERRUNS = _counter("stop_overruns", "Generations that Triton took past a stop.")
GUIDE_VIOLATIONS = _counter("guide_violations", "Outputs that did not fit their grammar.")
RETRIES = _counter("retries", "Generations sent to another replica before their first token.")
RESUMES = _counter("resumes", "Generations that went on at another replica in mid-stream.")
FIRST_TOKEN = _histogram(
    "time_to_first_token_seconds", "From sending a request to its first token."
)
BETWEEN_TOKENS = _histogram("time_between_tokens_seconds", "Between Triton's responses.")
IN_FLIGHT = Gauge(
    "gateway_streams_in_flight",
    "Generations running.",
    ["model"],
    multiprocess_mode="livesum",
    registry=REGISTRY,
)


class ModelMetrics:
    """One model's series, looked up once. They start at 0, so that an alert sees a first rise."""

    def __init__(self, model: str) -> None:
        self.input_tokens, self.output_tokens = (
            INPUT_TOKENS.labels(model),
            OUTPUT_TOKENS.labels(model),
        )
        self.held_tokens = HELD_TOKENS.labels(model)
        self.stop_overruns = STOP_OVERRUNS.labels(model)
        self.guide_violations = GUIDE_VIOLATIONS.labels(model)
        self.retries, self.resumes = RETRIES.labels(model), RESUMES.labels(model)
        self.first_token, self.between_tokens = (
            FIRST_TOKEN.labels(model),
            BETWEEN_TOKENS.labels(model),
        )
        self.in_flight = IN_FLIGHT.labels(model)


def exposition(replicas_ready: dict[tuple[str, str], bool]) -> bytes:
    """`replicas_ready` is by model and replica. Every worker probes them all, so any one knows."""
    own = prometheus.CollectorRegistry()
    ready = GaugeMetricFamily(
        "gateway_replica_ready", "1 if it can serve the model.", labels=["model", "replica"]
    )
    for labels, is_ready in replicas_ready.items():
        ready.add_metric(labels, is_ready)
    own.register(_Fixed(ready))
    if folder := os.environ.get(SHARED_FOLDER):
        _forget_dead_workers(Path(folder))
        multiprocess.MultiProcessCollector(own)  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(own)
    return prometheus.generate_latest(REGISTRY) + prometheus.generate_latest(own)


class _Fixed(Collector):
    def __init__(self, family: GaugeMetricFamily) -> None:
        self._family = family

    def collect(self) -> list[GaugeMetricFamily]:
        return [self._family]


def _forget_dead_workers(folder: Path) -> None:
    for file in folder.glob("gauge_live*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
