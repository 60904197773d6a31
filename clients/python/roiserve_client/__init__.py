"""The Python client of roiserve. It needs no PyTorch, and no compiler."""

from roiserve_client._async_client import AsyncClient
from roiserve_client._client import Client
from roiserve_client._drawing import draw
from roiserve_client._errors import Error
from roiserve_client._masks import Mask
from roiserve_client._options import Options
from roiserve_client._results import Box, Detection, Keypoint, Model, Result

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
