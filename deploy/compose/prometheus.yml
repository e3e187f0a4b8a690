global: { scrape_interval: 5s, evaluation_interval: 5s }
rule_files: [rules.yml]
scrape_configs:
  - job_name: offramp
    static_configs: [{ targets: ["controller:9464"], labels: { site: reference } }]
  - job_name: offramp-harness
    static_configs: [{ targets: ["harness:9465"], labels: { site: reference } }]
