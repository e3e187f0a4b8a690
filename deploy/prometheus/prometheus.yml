# Run with: prometheus --config.file=prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: offramp
    static_configs:
      - targets: ["127.0.0.1:9464"]
        labels:
          site: default # one controller decides for one site

  # Up only during `offramp replay --metrics 127.0.0.1:9465`.
  - job_name: offramp-harness
    static_configs:
      - targets: ["127.0.0.1:9465"]
