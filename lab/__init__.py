"""A real, uneven Kubernetes cluster on one machine, for tests, benchmarks and the demo."""
