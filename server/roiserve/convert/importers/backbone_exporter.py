"""Exports the backbone and neck of a Detectron2 or MMDetection model to ONNX.

Like `recorder.py`, which must lie beside it, this needs only Python 3.8 and the one framework.

    python backbone_exporter.py JOB.json OUT

It writes OUT/backbone.onnx, OUT/report.json, and OUT/maps.npz with the maps that the framework
itself gives on many canvases. A trace can freeze a size silently, and only those maps show it.
"""

from __future__ import annotations

import importlib.util
import inspect
import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

LUMA = (0.299, 0.587, 0.114)  # how Pillow and OpenCV turn RGB to grey
_STRIP_SIDE = 128
_EXAMPLE_CANVAS = (192, 288)
_CHANNELS_KEPT = 16
_NEWEST_OPSET = 17


class Probes(NamedTuple):
    """The canvases and the pixels on which a backbone is compared with its export."""

    short_side: int
    long_side: int
    step: int
    spread: float
    """That of an ordinary image's values, once they are normalised."""

    def padded(self, *sides: int) -> tuple[int, ...]:
        return tuple(-(-side // self.step) * self.step for side in sides)

    @property
    def largest(self) -> tuple[int, ...]:
        return self.padded(min(self.short_side, self.long_side), self.long_side)

    @property
    def example(self) -> Tensor:
        """The batch to trace."""
        return torch.zeros(2, 3, *self.padded(*_EXAMPLE_CANVAS))

    def strips(self) -> Iterator[list[tuple[int, ...]]]:
        """For each height and each width, a thin canvas, and a wider one in case that is too thin.

        With a step below 32, they are some of the sides, with every remainder in turn.
        """
        interval = self.step * (32 // self.step | 1)
        for side in range(self.largest[1], 0, -interval):
            lying = [self.padded(other, side) for other in (_STRIP_SIDE, self.largest[0])]
            yield lying
            yield [canvas[::-1] for canvas in lying]

    def pixels(self, canvas: Sequence[int]) -> Any:
        """An image [1, 3, H, W] of noise, which is the same in every environment."""
        noise = np.random.RandomState(list(canvas)).standard_normal((1, 3, *canvas))
        return (self.spread * noise).astype(np.float32)


class RgbBackbone(nn.Module):
    """A source's backbone and neck, made to take RGB [N, 3, H, W] and to give a list of maps."""

    def __init__(self, owner: nn.Module, run: Callable[[Tensor], Any], colours: str) -> None:
        """`owner` has the weights that `run` uses. It takes `colours`: RGB, BGR or grey."""
        super().__init__()
        self.owner, self._run, self._colours = owner, run, colours
        self.eval()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self._colours == "grey":
            pixels = (pixels * torch.tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        elif self._colours == "BGR":
            pixels = pixels.index_select(1, torch.tensor([2, 1, 0]))
        return list(self._run(pixels))


def some_channels(level: Any) -> Any:
    """The part of a map [N, C, H, W] that is compared, since all of them could take gigabytes."""
    return level[:, :: max(1, level.shape[1] // _CHANNELS_KEPT)]


@torch.no_grad()
def record_maps(backbone: nn.Module, probes: Probes) -> dict[str, Any]:
    """The backbone's maps on each canvas, under keys such as "128 96 0" for the finest level."""
    maps = {}

    def record(canvas: tuple[int, ...]) -> None:
        for index, level in enumerate(backbone(torch.from_numpy(probes.pixels(canvas)))):
            maps[f"{canvas[0]} {canvas[1]} {index}"] = some_channels(level).numpy().copy()

    record(probes.largest)
    record(probes.largest[::-1])
    for choices in probes.strips():
        for canvas in choices:
            try:
                record(canvas)
                break
            except (RuntimeError, AssertionError, ValueError):  # it has no answer there to match
                continue
    return maps


class _Parts(NamedTuple):
    detector: nn.Module
    """The model, without any wrapper."""
    run_backbone: Callable[[Tensor], Any]
    strides: list[int]
    """Those that its heads take the maps to have."""
    canvas_step: int | None


def _detectron2_parts(model: Any, role: str | None) -> _Parts:
    backbone = model.backbone
    if getattr(backbone, "padding_constraints", {}).get("square_size"):
        sys.exit("error: its backbone pads every image to one square, which is not supported")
    is_rcnn = hasattr(model, "proposal_generator")
    names = model.proposal_generator.in_features if is_rcnn else model.head_in_features

    def run(pixels: Tensor) -> list[Tensor]:
        maps = backbone(pixels)
        return [maps[name] for name in names]

    strides = [int(backbone.output_shape()[name].stride) for name in names]
    return _Parts(model, run, strides, max(1, backbone.size_divisibility))


def _mmdetection_parts(model: Any, role: str | None) -> _Parts:
    """`role` says whether a semi-supervised model predicts with its teacher or its student."""
    parts = (getattr(model, role) if role else model).modules()
    detector = next(part for part in parts if hasattr(part, "backbone"))
    head = getattr(detector, "rpn_head", None) or detector.bbox_head
    anchors = getattr(head, "prior_generator", None) or head.anchor_generator
    return _Parts(detector, detector.extract_feat, [int(x) for x, _ in anchors.strides], None)


def _adaptive_max_pool2d(maps: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """PyTorch's function, in operators whose trace holds for any size. Libra's neck needs it."""
    sizes = [output_size] * 2 if isinstance(output_size, int) else output_size
    for axis, size in zip((2, 3), sizes):
        side = maps.shape[axis]
        cells = torch.arange(side if size is None else size)
        count = cells.shape[0]
        first, last = cells * side // count, ((cells + 1) * side - 1) // count
        steps = torch.arange((last - first).max() + 1)  # type: ignore[call-overload]
        windows = torch.min(first[:, None] + steps, last[:, None])
        maps = (maps[:, :, windows] if axis == 2 else maps[:, :, :, windows]).max(axis + 1)[0]
    return maps


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    """PyTorch's function, whose own export divides by zero if there is one step."""
    places = torch.arange(steps, dtype=torch.float32)
    values: Tensor = start + (end - start) * places / places.max().clamp(min=1)
    return values.to(options.get("dtype") or torch.float32)


@torch.no_grad()
def trace(backbone: nn.Module, example: Tensor, levels: int) -> bytes:
    """The graph from TorchScript's exporter, which every version of PyTorch has."""
    opset = _NEWEST_OPSET
    while not importlib.util.find_spec(f"torch.onnx.symbolic_opset{opset}"):
        opset -= 1
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.onnx") and hasattr(module, "_add_onnxscript_fn"):
            # Only this last step needs the `onnx` package, and it would change nothing.
            vars(module)["_add_onnxscript_fn"] = lambda graph, *_: graph
    outputs = [f"map{index}" for index in range(levels)]
    axes = {
        name: {0: "images", 2: f"{name}_height", 3: f"{name}_width"}
        for name in ("pixels", *outputs)
    }
    export: Any = torch.onnx.export
    options = {"dynamo": False} if "dynamo" in inspect.signature(export).parameters else {}
    graph = io.BytesIO()
    pooling = mock.patch("torch.nn.functional.adaptive_max_pool2d", _adaptive_max_pool2d)
    with pooling, mock.patch("torch.linspace", _linspace):
        export(
            backbone,
            (example,),
            graph,
            input_names=["pixels"],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=opset,
            **options,
        )
    return graph.getvalue()


@torch.no_grad()
def _colours(parts: _Parts, example: Tensor, is_bgr: bool) -> str:
    try:
        parts.run_backbone(example[:1])
    except RuntimeError:
        with suppress(RuntimeError):
            parts.run_backbone(example[:1, :1])
            return "grey"
        raise
    return "BGR" if is_bgr else "RGB"


def main() -> None:
    recorder = importlib.import_module("recorder")
    job, out = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    recorder.import_modules(job["modules"])
    config = job["config"] and Path(job["config"])
    model = recorder.LOADERS[job["framework"]](Path(job["checkpoint"]), config).model
    find_parts = _detectron2_parts if job["framework"] == "detectron2" else _mmdetection_parts
    parts = find_parts(model, job["role"])
    probes = Probes(*job["probes"])
    probes = probes._replace(step=parts.canvas_step or probes.step)

    colours = _colours(parts, probes.example, job["is_bgr"])
    backbone = RgbBackbone(parts.detector, parts.run_backbone, colours)
    np.savez(out / "maps.npz", **record_maps(backbone, probes))
    try:
        (out / "backbone.onnx").write_bytes(trace(backbone, probes.example, len(parts.strides)))
    except Exception as error:  # the exporter's, or the backbone's own
        cause = str(error).strip().partition("\n")[0]
        sys.exit(f"error: PyTorch cannot export it for images of any size ({cause:.300})")
    weights = parts.detector.named_parameters()
    sums = {name: float(weight.detach().double().abs().sum()) for name, weight in weights}
    report = {"strides": parts.strides, "canvas_step": probes.step, "weight_sums": sums}
    (out / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
