"""Which engine runs a model."""

from collections.abc import Hashable
from contextlib import suppress

from roiserve.engines.engine import Engine
from roiserve.engines.hardware import choose_device
from roiserve.engines.precision import cpu_multiplies_bfloat16
from roiserve.engines.pytorch import CudaOptions, torch_engine
from roiserve.models.folder import (
    CALIBRATION_FILE,
    MODEL_FILES,
    ModelFolder,
    find_folder,
    open_folder,
)
from roiserve.models.frozen import has_onednn
from roiserve.models.spec import DarknetSpec, ImportedSpec


class FolderSource:
    """A model as its folder holds it, whenever it is opened."""

    def __init__(self, model: str, engine: str, precision: str, cuda: CudaOptions) -> None:
        self._path, self._engine, self._precision = find_folder(model), engine, precision
        self._cuda = cuda
        self.name = self._path.name

    def stamp(self) -> Hashable:
        """Follows links, so pointing one at another folder is a change."""
        files = []
        for name in MODEL_FILES:
            with suppress(OSError):
                found = (self._path / name).stat()
                files.append((name, found.st_ino, found.st_size, found.st_ctime_ns))
        return tuple(files)

    def open(self, device: str) -> Engine:
        return open_engine(str(self._path), self._engine, device, self._precision, self._cuda)


def open_engine(
    model: str, engine: str, device: str, precision: str, cuda: CudaOptions | None = None
) -> Engine:
    """`model` is a built-in name or a folder, and `engine` is auto, torch or onnxruntime."""
    folder = open_folder(model)
    if engine == "onnxruntime" or (engine == "auto" and _prefers_graph(folder, device, precision)):
        from roiserve.engines.onnx_runtime import OnnxRuntimeEngine

        return OnnxRuntimeEngine(folder, device, precision)
    return torch_engine(folder.load(), device, precision, cuda)


def _prefers_graph(folder: ModelFolder, device: str, precision: str) -> bool:
    spec = folder.spec
    if not folder.weights.exists():
        return folder.graph.exists()
    if choose_device(device).type == "cuda" or precision not in ("auto", "fp32"):
        return False
    if isinstance(spec, DarknetSpec) and spec.has_groups:
        return True  # its layers are so small that PyTorch's calls cost more than their work
    if not folder.graph.exists():
        return False
    if not has_onednn():
        return True
    # In float32 ONNX Runtime is the faster, but for maps large enough for Winograd.
    if isinstance(spec, ImportedSpec) and spec.backbone.trunk.startswith("resnet"):
        return False
    calibrated = (folder.path / CALIBRATION_FILE).exists()
    return precision == "fp32" or not (calibrated or cpu_multiplies_bfloat16())
