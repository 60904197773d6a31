"""Puts other processes over the mock."""

import os

from testing.mock_cuda.build import CUDNN_LIBRARY, HERE, LIBRARY, ROOT, MockUnavailableError, build

__all__ = ["MockUnavailableError", "environment"]


def environment(
    gpus: int = 1, mebibytes: int = 14_500, *, capability: int = 75, real_memory: bool = False
) -> dict[str, str]:
    """The variables to add to `os.environ`, so that a child and its own children have the mock.

    Each card has `mebibytes` of memory, for each process. A `capability` of 75 means 7.5.
    With `real_memory`, device memory is the host's, and copies move real bytes.

    Raises `MockUnavailableError` if PyTorch or our kernels were built without CUDA.
    """
    folder = build()
    return {
        # Last, since ASan must be first. ONNX Runtime opens cuDNN by name, and would get the real
        # one from PyTorch if the mock did not have that name from the start.
        "LD_PRELOAD": _joined(*_entries("LD_PRELOAD"), folder / LIBRARY, CUDNN_LIBRARY),
        "LD_LIBRARY_PATH": _joined(folder, *_entries("LD_LIBRARY_PATH")),
        "PYTHONPATH": _joined(HERE / "site", ROOT, *_entries("PYTHONPATH")),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "MOCK_CUDA_FOLDER": str(folder),
        "MOCK_CUDA_GPUS": str(gpus),
        "MOCK_CUDA_MEBIBYTES": str(mebibytes),
        "MOCK_CUDA_CAPABILITY": str(capability),
        "MOCK_CUDA_REAL_MEMORY": str(int(real_memory)),
    }


def _entries(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _joined(*entries: object) -> str:
    """Without repeats, since this process may be over the mock already."""
    return os.pathsep.join(dict.fromkeys(map(str, entries)))
