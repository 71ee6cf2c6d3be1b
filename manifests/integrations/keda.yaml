# For a schedule or a metric of your own. Leave `autoscaling` and `replicas` out of the resource.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: chat}
spec:
  scaleTargetRef: {apiVersion: tokenyard.dev/v1alpha1, kind: InferenceDeployment, name: chat}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum({__name__=~"tokenyard_(running|queued)_requests", namespace="default", deployment="chat"})
        threshold: "32"
    - type: cron
      metadata: {timezone: Europe/Berlin, start: 0 8 * * 1-5, end: 0 18 * * 1-5, desiredReplicas: "3"}
