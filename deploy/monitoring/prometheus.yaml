global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: roiserve
    dns_sd_configs: # one address for each replica
      - { names: [roiserve], type: A, port: 9464, refresh_interval: 5s }
