"""Which engine runs a model."""

from roiserve.engines.engine import Engine
from roiserve.engines.hardware import choose_device
from roiserve.models.folder import ModelFolder, open_folder


def open_engine(model: str, engine: str, device: str, precision: str) -> Engine:
    """`model` is a built-in name or a folder, and `engine` is auto, torch or onnxruntime."""
    folder = open_folder(model)
    if engine == "onnxruntime" or (engine == "auto" and _prefers_graph(folder, device, precision)):
        from roiserve.engines.onnx_runtime import OnnxRuntimeEngine

        return OnnxRuntimeEngine(folder, device, precision)
    from roiserve.engines.pytorch import TorchEngine

    return TorchEngine(folder.load(), device, precision)


def _prefers_graph(folder: ModelFolder, device: str, precision: str) -> bool:
    if not folder.graph.exists():
        return False
    suits = choose_device(device).type == "cpu" and precision in ("auto", "fp32")
    return suits or not folder.weights.exists()
