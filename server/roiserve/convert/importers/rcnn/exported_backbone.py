"""A backbone that we do not build, as an ONNX graph to put under our heads.

Its source exports it: a checkpoint's framework in its own Python, or PyTorch here for a live model.
Either graph must then give the source's maps on every size of canvas.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from roiserve.convert.graph_memory import measure_run_bytes
from roiserve.convert.importers.backbone_exporter import (
    Probes,
    RgbBackbone,
    record_maps,
    some_channels,
)
from roiserve.convert.importers.rcnn.assembly.assemble import ImportedModel
from roiserve.convert.importers.rcnn.assembly.infer_spec import USUAL_INPUT
from roiserve.convert.importers.rcnn.refusals import (
    KEEP_OR_RETRAIN,
    RefusalError,
    default_next_step,
)
from roiserve.convert.importers.rcnn.settings import ImportSettings
from roiserve.convert.importers.rcnn.sources.state_dict import StateDict
from roiserve.convert.importers.source_python import SourcePython
from roiserve.core.errors import ModelError, quoted
from roiserve.store.folder import GRAPH_FILE, Model, save_model, save_spec

if TYPE_CHECKING:
    import onnx

_PROBE_SIDE = 256
_PIXEL_SPREAD = 58  # of ImageNet's values, from 0 to 255
_TOLERANCE = 1e-3  # of a map's largest value
_BATCHED_CANVASES, _BATCH_MATES = 4, 2


class UnexportableError(RefusalError):
    next_step = (
        "Rewrite that part in PyTorch's own operators, with no size as a Python number, and import "
        f"again. Otherwise {KEEP_OR_RETRAIN}."
    )


def export_from_source(
    python: SourcePython,
    checkpoint: Path,
    config: Path | None,
    state_dict: StateDict,
    settings: ImportSettings,
) -> "onnx.ModelProto":
    """Has the checkpoint's framework export its backbone. Adds what that shows to `settings`."""
    probes = _probes(settings)
    with (
        default_next_step(
            f"That Python must run the model on a CPU, with --source-module for any code of your "
            f"own. If it does, {KEEP_OR_RETRAIN}."
        ),
        python.export_backbone(
            framework=state_dict.source.origin,
            checkpoint=checkpoint.absolute(),
            config=config,
            role=settings.peek("copy"),
            is_bgr=settings.use("bgr", False),
            probes=probes,
        ) as folder,
        np.load(folder / "maps.npz") as maps,
    ):
        report = json.loads((folder / "report.json").read_text())
        _require_same_weights(report["weight_sums"], state_dict.tensors)
        settings.read({"canvas_step": report["canvas_step"]}, "preprocessing")
        graph = (folder / "backbone.onnx").read_bytes()
        return accept_graph(graph, maps, report["strides"], settings)


class LiveBackbone(RgbBackbone):
    """A torchvision model's own backbone."""

    def __init__(self, model: Any) -> None:
        def run(pixels: Tensor) -> Any:
            maps = model.backbone(pixels)
            self._names[:] = ["0"] if isinstance(maps, Tensor) else maps
            return [maps] if isinstance(maps, Tensor) else maps.values()

        is_grey = len(model.transform.image_mean) == 1
        super().__init__(model.backbone, run, "grey" if is_grey else "RGB")
        self._names: list[str] = []
        try:
            with torch.no_grad():
                maps = self(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
        except Exception as error:  # it is the user's code
            raise UnexportableError(
                f"its backbone fails on an RGB or grey image of {_PROBE_SIDE} by {_PROBE_SIDE} "
                f"pixels, but must take any size ({error})"
            ) from error
        _require_finite([level.numpy() for level in maps])
        self.strides = {
            name: 2 ** round(math.log2(_PROBE_SIDE / level.shape[-2]))
            for name, level in zip(self._names, maps, strict=True)
        }
        """Each map's stride by its name, as torchvision infers it."""

    def export(self, settings: ImportSettings) -> "onnx.ModelProto":
        """Adds what the export shows to `settings`."""
        from roiserve.convert.export import export_backbone  # slow to import

        probes = _probes(settings)
        try:
            graph = export_backbone(self, probes.example, probes.step)
            maps = record_maps(self, probes)
        except Exception as error:  # the exporter's, or the backbone's own
            raise UnexportableError(
                f"its backbone is not one of ours, and PyTorch cannot export it for images of any "
                f"size ({_first_line(error.__cause__ or error)})"
            ) from error
        return accept_graph(graph, maps, list(self.strides.values()), settings)


def save_imported(out: Path, imported: ImportedModel, backbone: "onnx.ModelProto | None") -> None:
    """Writes a model folder. With an exported backbone, that has one graph and no weights."""
    if backbone is None:
        save_model(out, *imported)
        return
    from roiserve.convert.export import export_graph

    graph = export_graph(Model(out.name, *imported, digest=""), backbone)
    (out / GRAPH_FILE).write_bytes(graph)
    save_spec(out, imported.spec)


def _probes(settings: ImportSettings) -> Probes:
    def value(name: str) -> Any:
        return settings.peek(f"preprocessing.{name}") or USUAL_INPUT[name]

    spread = _PIXEL_SPREAD / (max(value("std")) or 1)
    return Probes(value("short_side"), value("long_side"), value("canvas_step"), spread)


def _require_same_weights(sums: Mapping[str, float], tensors: Mapping[str, Tensor]) -> None:
    """The heads must come from the copy of the weights that the framework has loaded."""
    for name in sorted(sums.keys() & tensors.keys()):
        if not math.isclose(sums[name], tensors[name].double().abs().sum(), rel_tol=1e-6):
            raise RefusalError(
                f"its framework has loaded another copy of the weights (see {quoted(name)})",
                "Choose that copy with --weights, or save yours in a checkpoint of its own.",
            )


def accept_graph(
    data: bytes, maps: Mapping[str, Any], strides: Sequence[int], settings: ImportSettings
) -> "onnx.ModelProto":
    """The graph in standard operators, once it has given the source's maps and been measured."""
    import onnxruntime  # these two are slow to import

    from roiserve.convert.backbone_graph import foreign_operators, standardise

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_mem_pattern = 4, False
    try:
        graph = standardise(data)
        if foreign := foreign_operators(graph):
            raise ModelError(f"it lacks the operators {', '.join(map(quoted, foreign))}")
        data = graph.SerializeToString()
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # the errors of ONNX and its runtime share no base
        raise UnexportableError(
            f"ONNX Runtime cannot run its exported backbone: {_first_line(error)}"
        ) from None
    probes = _probes(settings)
    channels = _require_same_maps(session, maps, probes)
    if len(channels) != len(strides):
        raise RefusalError(f"its backbone gives {len(channels)} maps for {len(strides)} strides")
    del session
    values = measure_run_bytes(data, probes.largest) / torch.float32.itemsize
    own = {
        "exported_strides": strides,
        "exported_channels": channels,
        "exported_activations_per_pixel": max(1, math.ceil(values / math.prod(probes.largest))),
    }
    settings.read(own, "backbone")
    return graph


def _require_same_maps(session: Any, maps: Mapping[str, Any], probes: Probes) -> list[int]:
    """Runs the graph on each canvas that `record_maps` has, and returns the maps' widths.

    On the smallest canvases, the image is also run in a batch behind others.
    """
    keys_by_canvas = defaultdict(list)
    for key in maps:
        height, width, _level = map(int, key.split())
        keys_by_canvas[height, width].append(key)
    for index, canvas in enumerate(sorted(keys_by_canvas, key=math.prod)):
        expected, alone = [maps[key] for key in keys_by_canvas[canvas]], probes.pixels(canvas)
        _require_finite(expected)
        batches = [alone]
        if index < _BATCHED_CANVASES:
            batches.append(np.concatenate([*[1 - alone] * _BATCH_MATES, alone]))
        for pixels in batches:
            where = f"on a canvas of {canvas[1]} by {canvas[0]}, in a batch of {len(pixels)}"
            try:
                found = session.run(None, {"pixels": pixels})
            except Exception as error:
                raise UnexportableError(
                    f"its backbone fails once it is exported, {where} ({_first_line(error)})"
                ) from None
            last = [some_channels(level[len(pixels) - 1 :]) for level in found]
            if len(last) != len(expected) or not all(map(_are_close, last, expected)):
                raise UnexportableError(
                    f"its backbone computes something else once it is exported, {where}"
                )
    return [level.shape[1] for level in found]


def _require_finite(maps: Sequence[Any]) -> None:
    if not all(np.isfinite(level).all() for level in maps):
        raise RefusalError("its backbone gives NaN or infinity, so it could detect nothing")


def _are_close(ours: Any, theirs: Any) -> bool:
    """By the largest difference, since a frozen padding may change only a map's edge."""
    limit = _TOLERANCE * np.abs(theirs).max(initial=0)
    return ours.shape == theirs.shape and bool((np.abs(ours - theirs) <= limit).all())


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
