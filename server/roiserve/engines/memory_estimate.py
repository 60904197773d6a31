"""Estimates of a model's memory, made before anything runs it."""

import torch

from roiserve.core.errors import ModelError
from roiserve.engines.engine import DTYPES
from roiserve.engines.hardware import gpu_memory_limit
from roiserve.engines.plan import Plan
from roiserve.models.families import FAMILIES
from roiserve.spec import ModelSpec
from roiserve.store.folder import SPEC_FILE, ModelFolder
from roiserve.system.resources import available_memory_bytes, memory_bytes

_MAX_SHARE_OF_MEMORY = 0.6  # the queues may take a quarter, and the process needs some
_DEFAULT_SHARE_OF_GPU = 0.5  # the rest is for a reload, or for other models
# A CPU is busy with one image already, so a large batch would only add to the wait.
_CPU_BATCH_SIZE = 4
_GPU_BATCH_SIZES = (16, 12, 8, 6, 4, 3, 2)


def default_batch_size(spec: ModelSpec, device: torch.device, precision: str) -> int:
    """On a GPU, the largest batch that leaves half of its memory free."""
    if spec.native_size:
        return 1
    if device.type != "cuda":
        return _CPU_BATCH_SIZE
    bytes_per_image = _activations_per_image(spec) * DTYPES[precision].itemsize
    budget = _DEFAULT_SHARE_OF_GPU * gpu_memory_limit(device)
    return next((size for size in _GPU_BATCH_SIZES if size * bytes_per_image <= budget), 1)


def _activations_per_image(spec: ModelSpec) -> int:
    return spec.preprocessing.sizing.largest.area * FAMILIES[spec.family].activations_per_pixel(
        spec
    )


def require_memory(folder: ModelFolder, device: torch.device, plan: Plan) -> None:
    """Raises unless one image of the largest size fits."""
    size = folder.spec.preprocessing.sizing.largest
    values = _activations_per_image(folder.spec)
    available: float
    if device.type == "cuda":
        needed, available = values * DTYPES[plan.precision].itemsize, gpu_memory_limit(device)
    else:
        needed = values * torch.float32.itemsize
        available = min(available_memory_bytes(), _MAX_SHARE_OF_MEMORY * memory_bytes())
    if needed > available:
        raise ModelError(
            f"{folder.name} would need about {needed / 1e9:.1f} GB of memory for an input of "
            f"{size.height} by {size.width}, and {device} has {available / 1e9:.1f} GB to give. "
            f"Check the sides in {folder.path / SPEC_FILE}."
        )
