# The chart's values in the local cluster, which reaches neither a registry nor the hub.
image:
  pullPolicy: Never
runtime:
  cacheClaims: {default: model-cache}
  env: {HF_HUB_OFFLINE: "1"}
operator:
  scrapeIntervalSeconds: 2
customMetrics:
  enabled: true
