"""The engine's load, among the metrics that Triton serves."""

from contextlib import suppress
from typing import Any

import triton_python_backend_utils as pb_utils
from vllm.v1.metrics.reader import get_metrics_snapshot

GAUGES = {
    "vllm:num_requests_running": "Requests in the engine's batch.",
    "vllm:num_requests_waiting": "Requests that wait for room in the engine's batch.",
    "vllm:kv_cache_usage_perc": "The share of the KV cache that is in use, from 0 to 1.",
}


class LoadMetrics:
    """Copies three of vLLM's own gauges to Triton, under the same names."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._families: list[Any] = []  # Triton drops a metric along with its family.
        self._gauges: dict[str, Any] = {}
        with suppress(pb_utils.TritonModelException):  # Triton may run with --allow-metrics=false.
            for name, about in GAUGES.items():
                family = pb_utils.MetricFamily(name, about, pb_utils.MetricFamily.GAUGE)
                self._families.append(family)
                self._gauges[name] = family.Metric(labels=labels)

    def update(self) -> None:
        """With data parallelism there is a value for each engine, and the busiest one's is used."""
        snapshot = get_metrics_snapshot()
        for name, gauge in self._gauges.items():
            gauge.set(max((metric.value for metric in snapshot if metric.name == name), default=0))

    def close(self) -> None:
        """Free the metrics now. Left until Python exits, they would crash Triton's stub."""
        self._gauges.clear()
        self._families.clear()
