# UWCQL_MODELS=/folder/with/policy.onnx GRAFANA_PASSWORD=... docker compose --file deploy/compose.yml up
# Every port is published on loopback only.
name: uwcql
services:
  uwcql:
    build: ..
    environment:
      UWCQL_INSECURE: "1"
    volumes:
      # The folder and not the file, or a replaced file would not show.
      - ${UWCQL_MODELS:?the folder that holds policy.onnx}:/models:ro
    ports: ["127.0.0.1:50051:50051"]
    read_only: true
    stop_grace_period: 35s

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.compose.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?a password for the user admin}
      # Grafana otherwise reports to its makers and downloads from them.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/uwcql.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/uwcql.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/uwcql.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
