"""Imports Darknet's `.cfg` and `.weights`."""

import struct
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from roiserve.convert.importers.darknet.cfg import parse
from roiserve.core.errors import ModelError
from roiserve.models.layers.batch_norm import fold_batch_norm
from roiserve.models.yolo.detector import Darknet, YoloDetector
from roiserve.spec import BASE_FORMAT_VERSION, DarknetSpec, describe_validation_error
from roiserve.system.parsers import read_bounded

_EPSILON = 1e-6
_THRESHOLDS = {"min_score": 0.01, "iou_threshold": 0.45, "max_boxes": 100}
_NORM_PARTS = ("bias", "weight", "running_mean", "running_var")


def from_darknet(
    cfg: Path, weights: Path, labels: Sequence[str] | None, letterbox: bool | None
) -> tuple[DarknetSpec, YoloDetector]:
    """Without `labels`, classes are numbered. Without `letterbox`, the `.cfg` decides."""
    try:
        config = parse(read_bounded(cfg).decode("utf-8-sig", errors="replace"))
        if labels is not None and len(labels) != config.classes:
            raise ModelError(f"it has {config.classes} classes, but {len(labels)} names were given")
        letterbox = config.letterbox if letterbox is None else letterbox
        canvas = {"width": config.width, "height": config.height}
        spec = DarknetSpec.model_validate(
            {
                "format_version": BASE_FORMAT_VERSION,
                "family": "yolov3",
                "labels": labels or [str(number) for number in range(config.classes)],
                "thresholds": _THRESHOLDS,
                "preprocessing": {**canvas, "fit": "letterbox" if letterbox else "stretch"},
                "layers": config.layers,
            }
        )
    except ValidationError as error:
        raise ModelError(f"cannot import {cfg}. {describe_validation_error(error)}") from None
    except (ModelError, ValueError) as error:
        raise ModelError(f"cannot import {cfg}: {error}") from None
    try:
        numbers = _parse_weights(weights.read_bytes())
        tensors = _split_weights(spec, config.batch_norm_layers, numbers)
        detector = YoloDetector(spec)
        _load_weights(detector.backbone, tensors)
    except ModelError as error:
        raise ModelError(f"cannot import {weights} with {cfg.name}: {error}") from None
    return spec, detector


def _parse_weights(data: bytes) -> Tensor:
    """The numbers after the header: a version, and a count of images that grew at version 0.2."""
    if len(data) < 20 or len(data) % 4:
        raise ModelError(f"its {len(data):,} bytes are not a header and 32-bit numbers")
    major, minor = struct.unpack_from("<2i", data)
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise ModelError("it does not start as Darknet's weights do")
    header = 20 if 10 * major + minor >= 2 else 16
    return torch.from_numpy(np.frombuffer(data, "<f4", offset=header).copy())


def _stored_shapes(
    network: Darknet, batch_norm_layers: Collection[int]
) -> Iterator[tuple[str, torch.Size]]:
    """The file's tensors, in order."""
    for name, conv in network.convolutions.items():
        shape = conv.get_parameter("weight").shape
        if int(name) in batch_norm_layers:
            yield from ((f"norm{name}.{part}", shape[:1]) for part in _NORM_PARTS)
        else:
            yield f"{name}.bias", shape[:1]
        yield f"{name}.weight", shape


def _split_weights(
    spec: DarknetSpec, batch_norm_layers: Collection[int], numbers: Tensor
) -> dict[str, Tensor]:
    with torch.device("meta"):  # a mistyped size must not take the memory that it asks for
        shapes = dict(_stored_shapes(Darknet(spec), batch_norm_layers))
    counts = [shape.numel() for shape in shapes.values()]
    if len(numbers) != sum(counts):
        cause = "is cut short, or " if len(numbers) < sum(counts) else ""
        raise ModelError(
            f"it holds {len(numbers):,} weights, but the layers need {sum(counts):,}. "
            f"It {cause}belongs to another configuration."
        )
    chunks = zip(shapes.items(), numbers.split(counts), strict=True)
    return {key: values.view(shape) for (key, shape), values in chunks}


def _load_weights(network: Darknet, weights: dict[str, Tensor]) -> None:
    for name, conv in network.convolutions.items():
        parts = fold_batch_norm(weights, name, f"norm{name}", _EPSILON)
        if not all(part.isfinite().all() for part in parts.values()):
            raise ModelError(f"layer {name} holds NaN or infinity, so it could detect nothing")
        conv.load_state_dict(parts)
