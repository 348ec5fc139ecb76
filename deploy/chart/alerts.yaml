# Prometheus rules for the gateway. The chart installs them with its ServiceMonitor. Otherwise, list
# this file under `rule_files`.
groups:
  - name: triton-gateway
    rules:
      - alert: GatewayErrors
        # Refusals and cancellations are the callers' own doing, and do not count.
        expr: |
          sum by (namespace, job) (rate(gateway_requests_total{ending=~"internal_error|backend_.*|stop_overrun|guide_violation"}[5m]))
            / sum by (namespace, job) (rate(gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 5% of requests fail. The gateway's log has their endings.

      - alert: GatewayNoReadyReplica
        expr: min by (namespace, job, model) (gateway_ready_replicas) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No Triton can serve {{ or $labels.model "any model" }}. The gateway's log says why.

      - alert: GatewayStopOverruns
        expr: sum by (namespace, job, model) (increase(gateway_stop_overruns_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Triton generated past a stop on {{ $labels.model }}. Run triton-gateway check.

      - alert: GatewayLongQueue
        expr: histogram_quantile(0.9, sum by (namespace, job, model, le) (rate(gateway_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Queued requests for {{ $labels.model }} wait over 5 seconds. Add Triton replicas, and raise max_streams.

      - alert: GatewayReloadFailed
        expr: max by (namespace, job) (gateway_reload_failed) == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The config file was refused, and the gateway would not start with it. The log says why.

      - alert: GatewayStoreDown
        expr: |
          sum by (namespace, job) (
            rate(gateway_limits_store_errors_total[2m])
            + rate(gateway_response_store_errors_total[2m])
            + rate(gateway_embedded_store_errors_total[2m])
          ) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A store is down or slow, so pods count alone or responses are not stored.
