global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: uwcql
    static_configs:
      - targets: ["uwcql:9464"]
