"""All that touches Kubernetes or Prometheus: watches, measurements, writes and the extender."""
