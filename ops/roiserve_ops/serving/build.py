"""What the kernels were compiled for, and which of their CUDA variants run."""

import hashlib
from pathlib import Path

from roiserve_ops._native import NO_CUDA, REBUILD, kernels

__all__ = [
    "NO_CUDA",
    "REBUILD",
    "cuda_architectures",
    "cuda_version",
    "digest",
    "has_cuda",
    "use_tuned_kernels",
]


def has_cuda() -> bool:
    return bool(kernels.HAS_CUDA)


def cuda_version() -> int:
    """The major version of the CUDA runtime that is linked in."""
    return int(kernels.CUDA_VERSION)


def cuda_architectures() -> list[str]:
    """The GPUs that the kernels were compiled for, in CMake's form: 75-real, or 90."""
    return str(kernels.CUDA_ARCHITECTURES).split()


def digest() -> str:
    """The SHA-256 of the compiled library."""
    return hashlib.sha256(Path(kernels.__file__).read_bytes()).hexdigest()


def use_tuned_kernels(tuned: bool) -> None:
    """Chooses between the tuned CUDA kernels and the plain ones, for the whole process."""
    for kernel, (default, *_) in kernels.variants().items():
        kernels.use_variant(kernel, default if tuned else "plain")
