# Values for prometheus-adapter's Helm chart, so that hpa.yaml reads Prometheus. Needs specdecode's
# monitoring.podMonitor.enabled, and its customMetrics.enabled off.
prometheus:
  url: http://prometheus-operated.monitoring.svc
  port: 9090
rules:
  default: false
  custom:
    - seriesQuery: >-
        {__name__=~"specdecode_(requests_in_flight|requests_waiting|kv_cache_usage_ratio)",
        namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
