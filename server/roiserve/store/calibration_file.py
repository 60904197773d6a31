"""`calibration.safetensors`: the ranges for int8, and the precisions that passed their check."""

import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from roiserve.core.errors import ModelError
from roiserve.optimize.calibration import (
    ActivationStatistics,
    Calibration,
    quantisable_convolutions,
)
from roiserve.spec import ModelSpec
from roiserve.store.checksums import load_tensors, save_tensors

LOWER_PRECISIONS = ("int8", "bf16")
_WEIGHTS, _PREPROCESSING = "weights_sha256", "preprocessing_sha256"
_STAYS_FLOAT = "stays_float"


class CalibrationFile(NamedTuple):
    ranges: Calibration
    """Empty for a model that has no int8 form."""
    precisions: tuple[str, ...]
    """Those below float32 that `--precision auto` may take on a CPU."""
    float_layers: Collection[str] = ()
    """The quantisable convolutions that have no ranges, since they are to stay in float32."""


def serialise(calibration: CalibrationFile, spec: ModelSpec, weights_digest: str) -> bytes:
    tensors = {
        f"{name}.{field}": values
        for name, statistics in calibration.ranges.items()
        for field, values in statistics._asdict().items()
    }
    for name in calibration.float_layers:
        tensors[f"{name}.{_STAYS_FLOAT}"] = torch.tensor(True)
    for precision in LOWER_PRECISIONS:
        tensors[f"allows_{precision}"] = torch.tensor(precision in calibration.precisions)
    tensors[_WEIGHTS] = _digest_tensor(weights_digest)
    tensors[_PREPROCESSING] = _digest_tensor(_preprocessing_digest(spec))
    return save_tensors(tensors)


def parse(
    data: bytes, spec: ModelSpec, detector: nn.Module, weights_digest: str
) -> CalibrationFile:
    """Raises `ModelError` unless the file was measured on these weights and this preprocessing."""
    stored = load_tensors(data)
    try:
        if stored[_WEIGHTS].tolist() != _digest_tensor(weights_digest).tolist():
            raise ModelError("it was measured on other weights")
        ranges = _parse_ranges(stored, detector)
        if _PREPROCESSING not in stored:  # version 1, which was written only if int8 passed
            return CalibrationFile(ranges, ("int8",))
        if stored[_PREPROCESSING].tolist() != _digest_tensor(_preprocessing_digest(spec)).tolist():
            raise ModelError("the preprocessing has changed since it was measured")
        allowed = tuple(
            precision for precision in LOWER_PRECISIONS if stored[f"allows_{precision}"].any()
        )
    except KeyError as key:
        raise ModelError(f"it has no {key}") from None
    return CalibrationFile(
        ranges, allowed, quantisable_convolutions(detector).keys() - ranges.keys()
    )


def _parse_ranges(stored: Mapping[str, Tensor], detector: nn.Module) -> Calibration:
    ranges = {}
    for name, conv in quantisable_convolutions(detector).items():
        if f"{name}.{_STAYS_FLOAT}" in stored:
            continue
        statistics = ActivationStatistics(
            *(stored[f"{name}.{field}"].float() for field in ActivationStatistics._fields)
        )
        shapes = [values.shape for values in statistics]
        if (
            shapes != [(2,), (2,), (conv.in_channels,)]
            or not torch.cat(statistics).isfinite().all()
        ):
            raise ModelError(f"its numbers for {name} are damaged")
        ranges[name] = statistics
    return ranges


def _preprocessing_digest(spec: ModelSpec) -> str:
    """Defaults are left out, so that a new setting does not void every calibration."""
    settings = spec.preprocessing.model_dump_json(exclude_defaults=True)
    if spec.bands or spec.range:
        settings += spec.model_dump_json(include={"bands", "range"})
    return hashlib.sha256(settings.encode()).hexdigest()


def _digest_tensor(digest: str) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)
