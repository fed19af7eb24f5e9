groups:
  - name: uwcql
    rules:
      - alert: UwcqlUncertaintyRising
        # Healthy is 1%. The last line keeps a trickle of requests from deciding.
        expr: |
          1 - sum by (model) (rate(uwcql_uncertainty_bucket{le="0.99"}[5m])) / sum by (model) (rate(uwcql_uncertainty_count[5m])) > 0.1
          and sum by (model) (increase(uwcql_uncertainty_count[5m])) > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s decisions have an uncertainty above 0.99."
      - alert: UwcqlAlarms
        # A false alarm comes alone, and its evidence fades in a few hundred steps. A fault shows in one of these ways.
        expr: |
          # Its evidence stays high.
          max by (model) (uwcql_longest_sustained_alarm_seconds) > 30
          # It is high for much of the time, in episode after episode. The last term allows for a fleet's false alarms.
          or sum by (model) (avg_over_time(uwcql_sustained_alarms[5m])) > 0.4 + 0.002 * sum by (model) (avg_over_time(uwcql_open_lanes[5m]))
          # It raises alarm after alarm, at ten times the default false-alarm rate.
          or sum by (model) (increase(uwcql_alarms_total[5m])) > 4
            and 1000 * sum by (model) (increase(uwcql_alarms_total[5m])) > 0.1 * sum by (model) (increase(uwcql_decisions_total[5m]))
          # It keeps a plant on the fallback, which can hide its evidence.
          or max by (model) (uwcql_longest_fallback_seconds) > 240
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Something that {{ $labels.model }} controls seems to be broken."
      - alert: UwcqlAlarmOn
        expr: sum by (model) (uwcql_active_alarms) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "An alarm of {{ $labels.model }} is on, and nobody has cleared it."
      - alert: UwcqlErrors
        expr: sum by (model, code) (rate(uwcql_errors_total{code!="UNAVAILABLE"}[5m])) > 0
        for: 6m  # longer than the window, so that a single bad request does not fire it
        labels: {severity: warning}
        annotations:
          summary: "Requests keep failing with {{ $labels.code }}."
      - alert: UwcqlSlow
        expr: histogram_quantile(0.99, sum by (model, le) (rate(uwcql_request_duration_seconds_bucket[5m]))) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 1% of {{ $labels.model }}'s decisions take over 10 ms in the server."
      - alert: UwcqlReloadRefused
        expr: sum by (model) (increase(uwcql_reloads_total{outcome="refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A new file for {{ $labels.model }} was refused, and the old one is still serving."
      - alert: UwcqlDown
        expr: up{job="uwcql"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
