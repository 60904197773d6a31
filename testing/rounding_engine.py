"""An engine that shows on a CPU what fp16 does to a model."""

import torch
from torch import Tensor, nn

from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.cpu import CpuEngine
from roiserve.models.layers.anchors import AnchorGenerator
from roiserve.optimize.onednn import OneDnnLinear
from roiserve.store.folder import Model


class RoundingEngine(CpuEngine):
    """Sums in float32, as a GPU does, and rounds each layer's weights, input and output to fp16."""

    largest_activation = 0.0

    def __init__(self, model: Model) -> None:
        for parameter in model.detector.parameters():
            parameter.data = parameter.data.half().float()
        super().__init__(model, Plan())
        for layer in _layers(model.detector):
            layer.register_forward_pre_hook(lambda _, inputs: tuple(map(self._round, inputs)))
            layer.register_forward_hook(lambda _, inputs, output: self._round(output))

    def _round(self, values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        least, greatest = torch.aminmax(values.permute(0, 2, 3, 1) if values.ndim == 4 else values)
        self.largest_activation = max(self.largest_activation, -float(least), float(greatest))
        return values.half().float()


def _layers(module: nn.Module) -> list[nn.Module]:
    """Those that compute in the model's precision. Boxes are float32 at every precision."""
    if isinstance(module, OneDnnLinear) or not any(module.children()):  # its slices are one sum
        return [] if isinstance(module, AnchorGenerator) else [module]
    parts = (part for name, part in module.named_children() if name != "suppression")
    return [layer for part in parts for layer in _layers(part)]
