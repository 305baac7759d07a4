image:
  # Holds specdecode-operator, specdecode-runtime-cpu and specdecode-runtime-cuda (make images).
  registry: localhost
  # Each defaults to the chart's appVersion.
  operatorTag: ""
  cpuTag: ""
  cudaTag: ""
  # These two apply to the operator's pod. Runtime pods take theirs from spec.podTemplate.
  pullPolicy: IfNotPresent
  pullSecrets: []

runtime:
  # namespace: claim. The download cache of resources that name none in spec.cache.
  cacheClaims: {}
  # Set in every runtime pod, such as HF_ENDPOINT for a mirror of the hub.
  env: {}

signingKey:
  # A Secret whose key.pem is an Ed25519 private key. By default the chart generates one and keeps
  # it over upgrades. Set this where manifests are rendered without a cluster, as Argo CD does.
  existingSecret: ""

operator:
  scrapeIntervalSeconds: 5
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
