"""Which engine runs a model."""

from collections.abc import Hashable
from contextlib import suppress

from roiserve.engines.engine import Engine
from roiserve.engines.hardware import choose_device
from roiserve.engines.pytorch import CudaOptions, torch_engine
from roiserve.models.folder import MODEL_FILES, ModelFolder, find_folder, open_folder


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
    if not folder.graph.exists():
        return False
    suits = choose_device(device).type == "cpu" and precision in ("auto", "fp32")
    return suits or not folder.weights.exists()
