"""What the parts share: the API models, the contract, and access to Kubernetes and Prometheus."""
