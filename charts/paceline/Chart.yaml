apiVersion: v2
name: paceline
description: PyTorch training on Kubernetes clusters whose GPUs, links and loads differ
type: application
version: 0.1.0
appVersion: 0.1.0
# Scheduling gates are stable from 1.30.
kubeVersion: ">=1.30.0-0"
