apiVersion: v2
name: busbw
description: GPU nodes that run busbw's benchmarks on request, over HTTP
version: 0.1.0
appVersion: 0.1.0
# For the label apps.kubernetes.io/pod-index, and for sidecars.
kubeVersion: ">=1.29.0-0"
