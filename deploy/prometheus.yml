# Scrapes a `uwcql serve` on this machine:
#   prometheus --config.file=deploy/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: uwcql
    static_configs:
      - targets: ["127.0.0.1:9464"]
