"""How much each of a backbone's convolutions suffers from int8."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from roiserve.models.layers.conv import Conv
from roiserve.optimize.calibration import Calibration, quantisable_convolutions
from roiserve.optimize.int8 import Int8Conv, as_floats
from roiserve_common.progress import track_progress


@torch.inference_mode()
def measure_sensitivity(
    detector: nn.Module, calibration: Calibration, pixels: Tensor
) -> dict[str, float]:
    """Quantises each convolution alone, and gives the relative squared error of the final maps.

    The detector must be the plain one, and `pixels` [N, 3, H, W] a batch for it.
    """
    backbone = detector.get_submodule("backbone")
    layers = quantisable_convolutions(detector)
    names = [name for name in layers if name.startswith("backbone.")]
    exact, errors = _as_list(backbone(pixels)), {}
    for name in track_progress(names, len(names), "Finding the sensitive layers"):
        in_int8 = Int8Conv(layers[name], calibration[name])
        with layers[name].register_forward_hook(partial(_run_instead, in_int8)):
            rounded = _as_list(backbone(pixels))
        pairs = zip(rounded, exact, strict=True)
        errors[name] = sum(float((a - b).square().sum() / b.square().sum()) for a, b in pairs)
    return errors


def _run_instead(
    in_int8: Int8Conv, _: Conv, inputs: tuple[Tensor | None, ...], __: Tensor
) -> Tensor:
    # The residual is copied, since the kernel may overwrite it.
    operands = (
        maps.clone(memory_format=torch.channels_last) for maps in inputs if maps is not None
    )
    return as_floats(in_int8(*operands))


def _as_list(maps: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [maps] if isinstance(maps, Tensor) else list(maps)
