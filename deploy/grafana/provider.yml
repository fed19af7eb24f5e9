apiVersion: 1
providers:
  - {name: uwcql, type: file, options: {path: /etc/grafana/dashboards}}
