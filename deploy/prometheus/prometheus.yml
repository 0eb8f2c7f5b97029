global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: aforge
    scheme: https
    authorization:
      credentials_file: /run/secrets/token
    tls_config:
      ca_file: /run/secrets/server.pem
    # List each server and not a load balancer, since each counts from its own start.
    static_configs:
      - targets: ["server:7071"]
