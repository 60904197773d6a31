"""The gRPC services: a thin layer over `roiserve.serving`."""
