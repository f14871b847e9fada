"""Builds the chart's Grafana dashboards with Grafana's own SDK. `make generate` writes them out."""
