global:
  scrape_interval: 15s
  evaluation_interval: 1m
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: collector
    honor_labels: true # so that `job` is the training job's name
    static_configs:
      - targets: ["collector:8889"]
