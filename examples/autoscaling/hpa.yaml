# Scales examples/smollm-cpu.yaml by its open requests. Needs the chart's customMetrics.enabled, or
# prometheus-adapter with prometheus-adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: smollm
spec:
  scaleTargetRef:
    apiVersion: specdecode.dev/v1alpha1
    kind: SpecDecodeDeployment
    name: smollm
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: specdecode_requests_in_flight}
        # The most requests that one replica serves at the speed you want.
        target: {type: AverageValue, averageValue: "4"}
