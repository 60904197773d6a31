"""Which numbers a model's layers compute in."""

import torch

from roiserve.errors import ModelError
from roiserve.models.calibration import roundable
from roiserve.models.detector import Model
from roiserve.models.frozen import has_onednn

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.float32,  # between the layers that round
}


def choose_precision(precision: str, device: torch.device, model: Model) -> str:
    """`precision` is auto, or one of `DTYPES`."""
    on_gpu = device.type == "cuda"
    if model.spec.native_size:
        if precision not in ("auto", "fp32"):
            raise ModelError(f"a {model.spec.family} model runs in fp32 only, not {precision}")
        return "fp32"
    if precision == "auto":
        if on_gpu:
            return "fp16"
        if model.spec.bears_bfloat16 and cpu_multiplies_bfloat16():  # emulated, it is slower
            return "bf16"
        return "int8" if model.calibration and has_onednn() else "fp32"
    if precision == "fp16" and not on_gpu:
        raise ModelError("fp16 needs a CUDA device: on a CPU, use fp32, bf16 or int8")
    if precision == "int8" and not roundable(model.detector):
        raise ModelError(f"a {model.spec.family} model has no int8 form")
    if precision == "int8" and (on_gpu or not has_onednn()):
        raise ModelError("int8 runs only on an x86 CPU: pass --device cpu, or another --precision")
    if precision == "int8" and not model.calibration:
        raise ModelError(
            f"int8 needs a calibration, and {model.name} has none. "
            f"`roiserve import MODEL --calibrate PHOTOS --out NEW` makes a copy with one."
        )
    return precision


def cpu_multiplies_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
