# Without Compose, copy provisioning/ to /etc/grafana/, and dashboards/ to /var/lib/grafana/.
apiVersion: 1
providers:
  - name: Offramp
    type: file
    options:
      path: /var/lib/grafana/dashboards
