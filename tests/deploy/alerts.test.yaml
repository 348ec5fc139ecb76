# Unit tests for `promtool test rules`. Each alert is quiet at first, and then fires.
rule_files: [../../deploy/chart/alerts.yaml]
tests:
  - name: errors count, and refusals do not
    interval: 1m
    input_series:
      - series: 'gateway_requests_total{ending="eos_token"}'
        values: 0+100x40
      - series: 'gateway_requests_total{ending="rate_limited"}'
        values: 0+50x40
      - series: 'gateway_requests_total{ending="backend_timeout"}'
        values: 0+2x20 60+20x19
    alert_rule_test:
      - eval_time: 20m
        alertname: GatewayErrors
      - eval_time: 35m
        alertname: GatewayErrors
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: More than 5% of requests fail. The gateway's log has their endings.

  - name: one replica is enough
    interval: 1m
    input_series:
      - series: 'gateway_ready_replicas{model="m"}'
        values: 2 1 1 1 0 0 0 0
    alert_rule_test:
      - eval_time: 5m
        alertname: GatewayNoReadyReplica
      - eval_time: 7m
        alertname: GatewayNoReadyReplica
        exp_alerts:
          - exp_labels: { severity: critical, model: m }
            exp_annotations:
              summary: No Triton can serve m. The gateway's log says why.

  - name: Triton has never named its model
    interval: 1m
    input_series:
      - series: 'gateway_ready_replicas'
        values: 0 0 0 0
    alert_rule_test:
      - eval_time: 3m
        alertname: GatewayNoReadyReplica
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No Triton can serve any model. The gateway's log says why.

  - name: the first overrun
    interval: 1m
    input_series:
      - series: 'gateway_stop_overruns_total{model="m"}'
        values: 0 0 0 1x30
    alert_rule_test:
      - eval_time: 2m
        alertname: GatewayStopOverruns
      - eval_time: 4m
        alertname: GatewayStopOverruns
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations:
              summary: Triton generated past a stop on m. Run triton-gateway check.
      - eval_time: 25m
        alertname: GatewayStopOverruns

  - name: short waits, and then long ones
    interval: 1m
    input_series:
      - series: 'gateway_queue_seconds_bucket{model="m", le="5.0"}'
        values: 0+10x20 200x20
      - series: 'gateway_queue_seconds_bucket{model="m", le="30.0"}'
        values: 0+10x41
      - series: 'gateway_queue_seconds_bucket{model="m", le="+Inf"}'
        values: 0+10x41
    alert_rule_test:
      - eval_time: 20m
        alertname: GatewayLongQueue
      - eval_time: 38m
        alertname: GatewayLongQueue
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations:
              summary: Queued requests for m wait over 5 seconds. Add Triton replicas, and raise max_streams.

  - name: a reload fails until the file is mended
    interval: 1m
    input_series:
      - series: 'gateway_reload_failed'
        values: 0 1 1 1 0
    alert_rule_test:
      - eval_time: 3m
        alertname: GatewayReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The config file was refused, and the gateway would not start with it. The log says why.
      - eval_time: 4m
        alertname: GatewayReloadFailed

  - name: one late answer, and then an outage
    interval: 1m
    input_series:
      - series: 'gateway_limits_store_errors_total'
        values: 0 0 1x20
      - series: 'gateway_response_store_errors_total'
        values: 0x10 5+5x11
      - series: 'gateway_embedded_store_errors_total'
        values: 0x22
    alert_rule_test:
      - eval_time: 9m
        alertname: GatewayStoreDown
      - eval_time: 20m
        alertname: GatewayStoreDown
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A store is down or slow, so pods count alone or responses are not stored.
