apiVersion: 1
providers:
  - name: aforge
    type: file
    options:
      path: /etc/grafana/dashboards
