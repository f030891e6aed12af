global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The metrics collector speaks for the whole fleet. The alerts know it by this job's name.
scrape_configs:
  - job_name: sublet
    authorization:
      # A copy of auth/metrics.token in the fleet's home.
      credentials_file: /etc/sublet-metrics/token
    static_configs:
      - targets: ["metrics:8080"]
