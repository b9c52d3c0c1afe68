# Has the Prometheus Operator scrape each container port named mfu-0, mfu-1 and so on, in pods that are labelled
# `mfu-meter: "true"`. Apply it in the jobs' namespace. docs/cluster.md shows a pod to go with it.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mfu-meter
  labels:
    app.kubernetes.io/name: mfu-meter
spec:
  selector:
    matchLabels:
      mfu-meter: "true"
  podMetricsEndpoints:
    # A job that has finished waits for one more scrape, so a short interval frees its devices sooner.
    - interval: 15s
      relabelings:
        # An endpoint with no `port` takes all of a pod's ports, so this one rule serves any number of ranks.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: mfu-[0-9]+
        - action: replace
          targetLabel: job
          replacement: training
