"""The Python client of roiserve. It needs grpcio, protobuf and Pillow, and no PyTorch."""

from roiserve_client._client import AsyncClient, Client
from roiserve_client._errors import Error
from roiserve_client._results import Box, Detection, Model, Result

__all__ = ["AsyncClient", "Box", "Client", "Detection", "Error", "Model", "Result"]
