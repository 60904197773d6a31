apiVersion: 1
providers:
  - name: roiserve
    options: { path: /etc/grafana/dashboards }
