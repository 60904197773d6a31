"""The Python client of roiserve. It needs no PyTorch, and no compiler."""

from roiserve_client._async_client import AsyncClient
from roiserve_client._client import Client
from roiserve_client._drawing import draw
from roiserve_client._options import Options
from roiserve_client.results import Detection, Keypoint, Model, Result
from roiserve_common.errors import Error
from roiserve_common.geometry import Box
from roiserve_common.masks import Mask

__all__ = [
    "AsyncClient",
    "Box",
    "Client",
    "Detection",
    "Error",
    "Keypoint",
    "Mask",
    "Model",
    "Options",
    "Result",
    "draw",
]
