apiVersion: v2
name: enginehouse
description: Builders, workers and a pool of runtimes, on PostgreSQL and S3
version: 0.2.0
appVersion: 0.2.0
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
