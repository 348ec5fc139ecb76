"""Prometheus metrics. No label value comes from a client, so the number of series is bounded."""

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

# Names the folder in which several worker processes share their values.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
REGISTRY = prometheus.CollectorRegistry()
SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class BulkHistogram(Histogram):
    """A histogram that records many values in one call.

    `observe` takes two locks for each value, and with several workers also writes to a shared file.
    benchmarks/README.md gives the saving. This class uses prometheus-client's protected fields.
    """

    def observe_all(self, amounts: Sequence[float]) -> None:
        """The same result as calling `observe` for each amount."""
        self._sum.inc(sum(amounts))
        buckets = map(partial(bisect_left, self._upper_bounds), amounts)
        for bucket, count in collections.Counter(buckets).items():
            self._buckets[bucket].inc(count)


def _counter(name: str, about: str, *labels: str) -> Counter:
    return Counter(f"gateway_{name}", about, labels or ["model"], registry=REGISTRY)


def _histogram(name: str, about: str) -> BulkHistogram:
    return BulkHistogram(f"gateway_{name}", about, ["model"], buckets=SECONDS, registry=REGISTRY)


def _gauge(name: str, about: str) -> Gauge:
    return Gauge(
        f"gateway_{name}", about, ["model"], multiprocess_mode="livesum", registry=REGISTRY
    )


REQUESTS = _counter("requests", "Finished generations and refused requests.", "route", "ending")
INPUT_TOKENS = _counter("input_tokens", "Prompt tokens received.")
CACHED_TOKENS = _counter("cached_tokens", "Prompt tokens that the backend found in its KV cache.")
OUTPUT_TOKENS = _counter("output_tokens", "Tokens generated.")
HELD_TOKENS = _counter("held_tokens", "Tokens whose text was held back when they arrived.")
STOP_OVERRUNS = _counter("stop_overruns", "Generations that Triton continued after a stop.")
GUIDE_VIOLATIONS = _counter("guide_violations", "Outputs that did not fit their grammar.")
RETRIES = _counter("retries", "Failovers to another replica before the first token.")
RESUMES = _counter("resumes", "Failovers to another replica in mid-stream.")
DROPPED_LOG_LINES = Counter(
    "gateway_dropped_log_lines", "Log lines lost because nothing read them.", registry=REGISTRY
)
KEY_REQUESTS = _counter("key_requests", "Requests that were run for a key.", "key", "model")
KEY_INPUT_TOKENS = _counter("key_input_tokens", "Prompt tokens that a key used.", "key", "model")
KEY_OUTPUT_TOKENS = _counter("key_output_tokens", "Tokens generated for a key.", "key", "model")
LIMITS_STORE_ERRORS = Counter(
    "gateway_limits_store_errors",
    "Checks and charges of per-minute limits that were skipped because their store was down.",
    registry=REGISTRY,
)
FIRST_TOKEN = _histogram(
    "time_to_first_token_seconds", "Time from sending a request to Triton until its first token."
)
BETWEEN_TOKENS = _histogram(
    "time_between_tokens_seconds", "Time between two of Triton's responses in one stream."
)
IN_FLIGHT = _gauge("streams_in_flight", "Generations that are running now.")
QUEUED = _gauge("queued_requests", "Requests that are waiting in the queue now.")


class ModelMetrics:
    """One model's time series. Creating them at start exports a 0, so alerts see the first rise."""

    def __init__(self, model: str) -> None:
        self.input_tokens, self.output_tokens = (
            INPUT_TOKENS.labels(model),
            OUTPUT_TOKENS.labels(model),
        )
        self.cached_tokens = CACHED_TOKENS.labels(model)
        self.held_tokens = HELD_TOKENS.labels(model)
        self.stop_overruns = STOP_OVERRUNS.labels(model)
        self.guide_violations = GUIDE_VIOLATIONS.labels(model)
        self.retries, self.resumes = RETRIES.labels(model), RESUMES.labels(model)
        self.first_token, self.between_tokens = (
            FIRST_TOKEN.labels(model),
            BETWEEN_TOKENS.labels(model),
        )
        self.in_flight = IN_FLIGHT.labels(model)
        QUEUED.labels(model)


class KeyMetrics:
    """One key's time series for one model."""

    def __init__(self, key: str, model: str) -> None:
        self.requests = KEY_REQUESTS.labels(key, model)
        self.input_tokens = KEY_INPUT_TOKENS.labels(key, model)
        self.output_tokens = KEY_OUTPUT_TOKENS.labels(key, model)


def exposition(replicas_ready: dict[tuple[str, str], bool]) -> bytes:
    """The body of `/metrics`, with the values of all workers added up.

    `replicas_ready` is keyed by model and replica. It needs no adding up, because every worker
    probes every replica.
    """
    own = prometheus.CollectorRegistry()
    ready = GaugeMetricFamily(
        "gateway_replica_ready",
        "1 if the replica can serve the model, else 0.",
        labels=["model", "replica"],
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
    """A collector of one metric family whose values are already known."""

    def __init__(self, family: GaugeMetricFamily) -> None:
        self._family = family

    def collect(self) -> list[GaugeMetricFamily]:
        return [self._family]


def _forget_dead_workers(folder: Path) -> None:
    """Delete the gauges of workers that have died, so that their streams no longer count."""
    for file in folder.glob("gauge_live*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
