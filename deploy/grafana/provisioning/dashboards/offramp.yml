apiVersion: 1
providers:
  - name: Offramp
    type: file
    options:
      path: /var/lib/grafana/dashboards
