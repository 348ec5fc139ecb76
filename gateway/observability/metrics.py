"""Prometheus metrics. No label value comes from a client, so the number of series is bounded."""

import collections
import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

# The environment variable that names the folder in which worker processes share metric values.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
RELOAD_FAILED_FILE = "reload-failed"  # In that folder. It is empty after a reload that succeeded.
REGISTRY = prometheus.CollectorRegistry()
SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_has_reload_failed = False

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


def _counter(name: str, about: str, labels: Sequence[str] = ("model",)) -> Counter:
    return Counter(f"gateway_{name}", about, labels, registry=REGISTRY)


def _histogram(name: str, about: str, labels: Sequence[str] = ("model",)) -> BulkHistogram:
    return BulkHistogram(f"gateway_{name}", about, labels, buckets=SECONDS, registry=REGISTRY)


def _gauge(name: str, about: str) -> Gauge:
    return Gauge(
        f"gateway_{name}", about, ["model"], multiprocess_mode="livesum", registry=REGISTRY
    )


REQUESTS = _counter("requests", "Finished generations and refused requests.", ["route", "ending"])
QUEUED = _gauge("queued_requests", "Requests that are waiting in the queue now.")
QUEUE_SECONDS = _histogram("queue_seconds", "Time that a queued request waited for its streams.")
KEY_REFUSALS = _counter("key_refusals", "Requests of a key that were refused.", ["key", "code"])
DROPPED_LOG_LINES = _counter("dropped_log_lines", "Log lines lost because nothing read them.", [])
LIMITS_STORE_ERRORS = _counter(
    "limits_store_errors", "Calls to --limits-store that failed, were skipped or came late.", []
)
RESPONSE_STORE_ERRORS = _counter(
    "response_store_errors", "Calls to the Redis of --response-store that failed.", []
)
EMBEDDED_STORE_ERRORS = _counter(
    "embedded_store_errors", "Calls that the parent process's store did not answer.", []
)
STORE_SECONDS = _histogram("store_seconds", "Time that a call to Redis took.", ["store"])


class _Labelled:
    """A group of Prometheus metrics, which a subclass declares as class attributes.

    An instance replaces each metric with its time series for the given label values. A base model's
    is made at start, which exports a 0, so that alerts see the first rise.
    """

    def __init__(self, *labels: str) -> None:
        for name, metric in vars(type(self)).items():
            if isinstance(metric, Counter | Gauge | Histogram):
                setattr(self, name, metric.labels(*labels))


class ModelMetrics(_Labelled):
    """The Prometheus time series of one model, labelled with the model's name."""

    input_tokens = _counter("input_tokens", "Prompt tokens received.")
    cached_tokens = _counter(
        "cached_tokens", "Prompt tokens that the backend found in its KV cache."
    )
    output_tokens = _counter("output_tokens", "Tokens generated.")
    held_tokens = _counter("held_tokens", "Tokens whose text was held back when they arrived.")
    stop_overruns = _counter("stop_overruns", "Generations that Triton continued after a stop.")
    guide_violations = _counter("guide_violations", "Outputs that did not fit their grammar.")
    repaired_calls = _counter("repaired_calls", "Tool calls whose arguments were generated again.")
    unrepaired_calls = _counter("unrepaired_calls", "Faulty tool calls whose repair failed.")
    retries = _counter("retries", "Failovers to another replica before the first token.")
    resumes = _counter("resumes", "Failovers to another replica in mid-stream.")
    first_token = _histogram(
        "time_to_first_token_seconds",
        "Time from sending a request to Triton until its first token.",
    )
    between_tokens = _histogram(
        "time_between_tokens_seconds", "Time between two of Triton's responses in one stream."
    )
    in_flight = _gauge("streams_in_flight", "Generations that are running now.")
    queued, queue_seconds = QUEUED, QUEUE_SECONDS


class KeyMetrics(_Labelled):
    """The Prometheus time series of one API key on one model, labelled with both their names."""

    requests = _counter("key_requests", "Requests that were run for a key.", ["key", "model"])
    input_tokens = _counter("key_input_tokens", "Prompt tokens that a key used.", ["key", "model"])
    output_tokens = _counter("key_output_tokens", "Tokens generated for a key.", ["key", "model"])


def note_reload(*, has_failed: bool) -> None:
    """Record the outcome of a reload. With several workers, their parent does so in a file."""
    global _has_reload_failed
    _has_reload_failed = has_failed
    if folder := os.environ.get(SHARED_FOLDER):
        Path(folder, RELOAD_FAILED_FILE).write_text("failed" * has_failed)


def exposition(replicas_ready: dict[str, dict[str, bool]]) -> bytes:
    """The body of `/metrics`, with the values of all workers added up.

    `replicas_ready` is keyed by model and then replica. It needs no adding up, because every worker
    probes every replica.
    """
    ready = GaugeMetricFamily(
        "gateway_replica_ready",
        "1 if the replica can serve the model, else 0.",
        labels=["model", "replica"],
    )
    count = GaugeMetricFamily(
        "gateway_ready_replicas", "Replicas that can serve the model.", labels=["model"]
    )
    # While Triton has not said what to serve, a model with no name shows that nothing is ready.
    for model, replicas in (replicas_ready or {"": {}}).items():
        count.add_metric([model], sum(replicas.values()))
        for replica, is_ready in replicas.items():
            ready.add_metric([model, replica], is_ready)
    has_failed = _has_reload_failed
    collector: Collector = REGISTRY
    if folder := os.environ.get(SHARED_FOLDER):
        _forget_dead_workers(Path(folder))
        has_failed = (file := Path(folder, RELOAD_FAILED_FILE)).exists() and bool(file.read_text())
        collector = multiprocess.MultiProcessCollector(None)  # type: ignore[no-untyped-call]
    about = "1 if the last reload of the config failed, else 0."
    reload = GaugeMetricFamily("gateway_reload_failed", about, value=has_failed)
    families = [*collector.collect(), ready, count, reload]
    return prometheus.generate_latest(SimpleNamespace(collect=lambda: families))


def _forget_dead_workers(folder: Path) -> None:
    """Delete the gauges of workers that have died, so that their streams no longer count."""
    for file in folder.glob("gauge_live*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
