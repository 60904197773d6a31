"""Admission, batching and metrics. Nothing here knows of gRPC."""
