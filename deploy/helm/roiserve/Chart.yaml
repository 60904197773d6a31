apiVersion: v2
name: roiserve
description: Two-stage object detectors behind gRPC
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
