"""Builds the engine that a plan names."""

from collections.abc import Callable

import torch

from roiserve.engines.engine import Engine
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.engines.pytorch.cuda import CudaEngine
from roiserve.store.folder import Model, ModelFolder


def build_engine(
    folder: ModelFolder, load: Callable[[], Model], device: torch.device, plan: Plan
) -> Engine:
    """`load` gives the folder's model, which the engine takes over. An ONNX graph needs none."""
    if plan.engine == "onnxruntime":
        from roiserve.engines.onnx_runtime import OnnxRuntimeEngine  # slow to import

        return OnnxRuntimeEngine(folder, device, plan)
    return CudaEngine(load(), device, plan) if device.type == "cuda" else CpuEngine(load(), plan)
