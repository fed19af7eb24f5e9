# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - name: Only the model in trouble fires, and only once it is
    interval: 1m
    input_series:
      - {series: 'uwcql_decisions_total{model="sound"}', values: 0+10000x30}
      - {series: 'uwcql_uncertainty_count{model="sound"}', values: 0+10000x30}
      - {series: 'uwcql_uncertainty_bucket{model="sound",le="0.99"}', values: 0+9900x30}
      - {series: 'uwcql_alarms_total{model="sound"}', values: 0x17 1x12}
      - {series: 'uwcql_errors_total{model="sound",code="INVALID_ARGUMENT"}', values: 0x15 1x14}
      - {series: 'uwcql_request_duration_seconds_bucket{model="sound",le="0.001"}', values: 0+10000x30}
      - {series: 'uwcql_request_duration_seconds_bucket{model="sound",le="+Inf"}', values: 0+10000x30}
      - {series: 'uwcql_reloads_total{model="sound",outcome="loaded"}', values: 0+1x30}
      - {series: 'up{job="uwcql",instance="a"}', values: 1x30}
      - {series: 'uwcql_uncertainty_count{model="idle"}', values: 0+10x30}
      - {series: 'uwcql_uncertainty_bucket{model="idle",le="0.99"}', values: 0x30}
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+10000x30}
      - {series: 'uwcql_uncertainty_count{model="arm"}', values: 0+10000x30}
      - {series: 'uwcql_uncertainty_bucket{model="arm",le="0.99"}', values: 0+9900x10 104000+5000x19}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x10 5+5x19}
      - {series: 'uwcql_errors_total{model="arm",code="INTERNAL"}', values: 0x10 1+1x19}
      - {series: 'uwcql_request_duration_seconds_bucket{model="arm",le="0.001"}', values: 0+10000x10 109000+9000x19}
      - {series: 'uwcql_request_duration_seconds_bucket{model="arm",le="0.05"}', values: 0+10000x30}
      - {series: 'uwcql_request_duration_seconds_bucket{model="arm",le="+Inf"}', values: 0+10000x30}
      - {series: 'uwcql_reloads_total{model="arm",outcome="refused"}', values: 0x10 1x19}
      - {series: 'up{job="uwcql",instance="b"}', values: 1x10 0x19}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
    alert_rule_test:
      - alertname: UwcqlUncertaintyRising
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: arm, severity: warning}
            exp_annotations: {summary: "50% of arm's decisions have an uncertainty above 0.99."}
      - alertname: UwcqlAlarms
        eval_time: 20m
        exp_alerts: &broken
          - exp_labels: {model: arm, severity: critical}
            exp_annotations: {summary: "Something that arm controls seems to be broken."}
      - alertname: UwcqlErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: arm, code: INTERNAL, severity: warning}
            exp_annotations: {summary: "Requests keep failing with INTERNAL."}
      - alertname: UwcqlSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: arm, severity: warning}
            exp_annotations: {summary: "More than 1% of arm's decisions take over 10 ms in the server."}
      - alertname: UwcqlReloadRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: arm, severity: warning}
            exp_annotations: {summary: "A new file for arm was refused, and the old one is still serving."}
      - alertname: UwcqlDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: uwcql, instance: b, severity: critical}
            exp_annotations: {summary: "b does not answer."}

  # From here on, trouble starts after 10 minutes.
  - name: One broken robot at 100 Hz, in one endless episode
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+500x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_active_alarms{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0x119 0+5x120}
    alert_rule_test:
      - {alertname: UwcqlAlarms, eval_time: 12m, exp_alerts: *broken}

  - name: One broken robot among 1,000
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+500000x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1000x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_active_alarms{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0x119 0+5x120}
    alert_rule_test:
      - {alertname: UwcqlAlarms, eval_time: 12m, exp_alerts: *broken}

  - name: One broken robot at 20 Hz, whose alarms end with their episodes
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+100x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x119 1x19 2x19 3x19}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 0x119 1x16 0x2 1x16 0x2 1x16 0x2}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0x119 0+5x16 0x2 0+5x16 0x2 0+5x16 0x2}
    alert_rule_test:
      - {alertname: UwcqlAlarms, eval_time: 14m, exp_alerts: *broken}

  - name: One broken robot among 1,000, whose fallback hides the evidence
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+500000x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1000x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_active_alarms{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_active_fallbacks{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_longest_fallback_seconds{model="arm"}', values: 0x119 0+5x120}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 0x119 1x3 0x116}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0x119 0+5x3 0x116}
    alert_rule_test:
      - {alertname: UwcqlAlarms, eval_time: 15m30s, exp_alerts: *broken}

  - name: One false alarm at 20 Hz, which ends with its episode of 1,000 steps
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+100x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_active_alarms{model="arm"}', values: 0x119 1x9 0x110}
      - {series: 'uwcql_active_fallbacks{model="arm"}', values: 0x119 1x9 0x110}
      - {series: 'uwcql_longest_fallback_seconds{model="arm"}', values: 0x119 0+5x9 0x110}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 0x119 1x3 0x116}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0x119 0+5x3 0x116}
    promql_expr_test:
      - expr: max(max_over_time(ALERTS{alertname=~".+",alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []

  - name: One false alarm at 20 Hz that nobody clears is only a warning
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+100x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_active_alarms{model="arm"}', values: 0x119 1x120}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 0x119 1x3 0x116}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0x119 0+5x3 0x116}
    promql_expr_test:
      - expr: max(max_over_time(ALERTS{alertname=~"UwcqlAlarms",alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []
      - expr: max(max_over_time(ALERTS{alertname=~"UwcqlAlarmOn",alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 1}]

  - name: A new replica takes over a false alarm
    interval: 5s
    input_series:
      - {series: 'uwcql_decisions_total{model="arm"}', values: 0+100x240}
      - {series: 'uwcql_open_lanes{model="arm"}', values: 1x240}
      - {series: 'uwcql_alarms_total{model="arm"}', values: 0x240}
      - {series: 'uwcql_sustained_alarms{model="arm"}', values: 1x3 0x236}
      - {series: 'uwcql_longest_sustained_alarm_seconds{model="arm"}', values: 0+5x3 0x236}
      - {series: 'uwcql_active_fallbacks{model="arm"}', values: 1x9 0x230}
      - {series: 'uwcql_longest_fallback_seconds{model="arm"}', values: 0+5x9 0x230}
    promql_expr_test:
      - expr: max(max_over_time(ALERTS{alertname=~".+",alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []
