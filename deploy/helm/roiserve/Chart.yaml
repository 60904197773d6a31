apiVersion: v2
name: roiserve
description: Two-stage object detectors behind gRPC
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
