"""How a model is to run, as a value."""

from dataclasses import dataclass

FAST_PATHS = {"graphs": "CUDA graphs", "tuned_kernels": "tuned kernels", "fusion": "fusion"}
"""The fast paths on CUDA that autotuning may drop, and their names in the log."""
_ENGINE_NAMES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime"}


@dataclass(frozen=True)
class PlanOptions:
    """What the user asks for. "auto" and None leave the choice to `choose_plan`."""

    engine: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    graphs: bool | None = None
    fusion: bool | None = None
    jpeg: bool = False


@dataclass(frozen=True)
class Plan:
    """One way to run a model. The four switches apply on CUDA alone."""

    engine: str = "torch"
    """torch or onnxruntime."""
    precision: str = "fp32"
    """fp32, fp16, bf16 or int8."""
    batch_size: int = 1
    """The most images in a batch."""
    graphs: bool = False
    tuned_kernels: bool = False
    """The tuned kernels for pooling and NMS, and the one that takes R-FCN's vote."""
    fusion: bool = False
    jpeg: bool = False
    """Whether nvJPEG decodes ordinary JPEGs."""

    def __str__(self) -> str:
        switches = FAST_PATHS | {"jpeg": "nvJPEG"}
        fast_paths = ", ".join(name for field, name in switches.items() if getattr(self, field))
        basis = f"{_ENGINE_NAMES[self.engine]} in {self.precision}"
        return f"{basis}, with {fast_paths}" if fast_paths else basis
