# prometheus --config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  # The rules need this job's name, and one `site` for a daemon and its standbys.
  - job_name: offramp
    static_configs:
      - targets: ["127.0.0.1:9464"]
        labels:
          site: default

  # Up only during `offramp replay --metrics 127.0.0.1:9465`.
  - job_name: offramp-harness
    static_configs:
      - targets: ["127.0.0.1:9465"]
        labels:
          site: default
