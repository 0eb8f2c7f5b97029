apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # $__rate_interval is worked out from this, so it must match scrape_interval.
      timeInterval: 15s
