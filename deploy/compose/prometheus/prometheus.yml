global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The metrics collector speaks for the whole fleet. The alerts know it by this job's name.
scrape_configs:
  - job_name: sublet
    static_configs:
      - targets: ["metrics:8080"]
