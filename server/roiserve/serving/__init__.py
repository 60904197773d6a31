"""Admission, batching, the models' life cycle and metrics. Nothing here knows of gRPC."""
