"""A whole detector as one ONNX graph, for any batch, and any canvas that the model has."""

import hashlib
import logging
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.export import Dim

from roiserve.convert.backbone_graph import OPSET, prepend_backbone
from roiserve.core.errors import ModelError
from roiserve.core.images import RowLimit, Size
from roiserve.images.size_policy import FixedSizePolicy
from roiserve.models.backbones.registry import output_maps
from roiserve.models.detector import BOX_OUTPUTS, Detector, ImageBatch
from roiserve.spec import ImportedSpec, ModelSpec
from roiserve.spec.imported import PYRAMID_STEP
from roiserve.store.checksums import append_graph_checksum
from roiserve.store.folder import GRAPH_FILE, Model, ModelFolder, load_model
from roiserve.system.files import atomic_folder
from roiserve.system.subprocesses import child_command

SETTINGS_KEY, WEIGHTS_KEY = "roiserve.settings", "roiserve.weights"
INPUT_NAMES = ("pixels", "sizes", "wanted", "row_limits")
"""The graph's names for `ImageBatch`'s fields."""
_EXAMPLE_CANVAS = Size(5 * PYRAMID_STEP, 7 * PYRAMID_STEP)


class _ExportWrapper(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, inputs: Sequence[Tensor], maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`inputs` are `ImageBatch`'s fields. Any `maps` take the place of the backbone's."""
        backbone = self.detector.get_submodule("backbone") if maps else None
        with backbone.register_forward_hook(lambda *_: maps) if backbone else nullcontext():
            return tuple(self.detector(ImageBatch(*inputs)).by_name().values())


def export_folder(folder: ModelFolder, out: Path) -> None:
    """Writes a copy of the folder with an ONNX graph in it, which either engine can serve."""
    with atomic_folder(out) as staging:
        graph = export_graph(_load_exportable(folder))
        folder.copy_to(staging)
        (staging / GRAPH_FILE).write_bytes(graph)


def export_in_subprocess(folder: ModelFolder) -> bytes:
    """Exports in a child process, since the exporter changes how all threads' operators behave."""
    _load_exportable(folder)  # a problem with the folder is best explained here
    child = subprocess.run(child_command(__name__, str(folder.path)), capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip()[-500:]
        raise ModelError(f"exporting {folder.name} ended with status {child.returncode}: {cause}")
    return child.stdout


def _load_exportable(folder: ModelFolder) -> Model:
    if folder.spec.native_size:
        raise ModelError(
            f"a {folder.spec.family} model has no ONNX form; it runs in --engine torch"
        )
    return folder.load()


def export_graph(model: Model, backbone: onnx.ModelProto | None = None) -> bytes:
    """Traces a graph whose inputs are `ImageBatch`'s fields, and whose outputs `Detections`'s.

    `backbone` is the graph of an exported one, for a detector that has only its heads.
    """
    fixed = _fixed_canvas(model.spec)
    optional = [torch.ones(2, len(model.spec.labels), dtype=torch.bool)]
    if model.detector.extra_outputs:
        optional.append(torch.tensor([RowLimit()] * 2))
    pixels = torch.zeros(2, 3, *(fixed or _EXAMPLE_CANVAS))
    inputs = [pixels, torch.full((2, 2), 100.0), *optional]
    maps = _example_maps(model.spec) if backbone else {}
    images = {0: Dim("images")}
    canvas = {} if fixed else _canvas_axes(model.spec.preprocessing.sizing.canvas_step)
    # Only the backbone knows how it rounds, so each map's size is free of the canvas's.
    map_axes = [images | {2: Dim(f"{name}_height"), 3: Dim(f"{name}_width")} for name in maps]
    program = _trace(
        _ExportWrapper(model.detector),
        (inputs, list(maps.values())),
        dynamic_shapes=([images | canvas, *[images] * (len(inputs) - 1)], map_axes),
        input_names=[*INPUT_NAMES[: len(inputs)], *maps],
        output_names=[*BOX_OUTPUTS, *(extra.name for extra in model.detector.extra_outputs)],
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    for port, rows in zip(program.model.graph.inputs[2 : len(inputs)], optional, strict=True):
        _set_default(program.model.graph, port, rows[:1])
    program.model.metadata_props[SETTINGS_KEY] = settings_digest(model.spec)
    program.model.metadata_props[WEIGHTS_KEY] = model.digest
    graph = program.model_proto
    if backbone:
        prepend_backbone(graph, backbone, list(maps))
    return append_graph_checksum(graph.SerializeToString())


def export_backbone(backbone: nn.Module, example: Tensor, canvas_step: int) -> bytes:
    """Traces a module that takes `pixels` alone, for any batch and any canvas."""
    axes = {0: Dim("images")} | _canvas_axes(canvas_step)
    program = _trace(backbone, (example,), dynamic_shapes=(axes,), input_names=["pixels"])
    return program.model_proto.SerializeToString()


def _trace(module: nn.Module, example: tuple[Any, ...], **options: Any) -> torch.onnx.ONNXProgram:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # of PyTorch's own internals
        program = torch.onnx.export(
            module.eval(), example, dynamo=True, opset_version=OPSET, verbose=False, **options
        )
    assert program is not None
    return program


def _example_maps(spec: ModelSpec) -> dict[str, Tensor]:
    """No side is 1, which the exporter would take for a constant."""
    assert isinstance(spec, ImportedSpec)
    return {
        f"map{index}": torch.zeros(2, channels, *(2 + side // stride for side in _EXAMPLE_CANVAS))
        for index, (stride, channels) in enumerate(output_maps(spec.backbone))
    }


def _fixed_canvas(spec: ModelSpec) -> Size | None:
    sizing = spec.preprocessing.sizing
    return sizing.size if isinstance(sizing, FixedSizePolicy) else None


def _canvas_axes(step: int) -> dict[int, Any]:
    if step % PYRAMID_STEP:
        return {2: Dim("height"), 3: Dim("width")}
    return {2: PYRAMID_STEP * Dim("rows"), 3: PYRAMID_STEP * Dim("columns")}


def _set_default(graph: ir.Graph, port: ir.Value, row: Tensor) -> None:
    """Makes an input optional. Its default is one row, which is repeated for each image.

    It is repeated at once, since the exporter may read the batch's size from any of the inputs.
    """
    port.shape, port.const_value = ir.Shape([None, row.shape[1]]), ir.tensor(row.numpy())
    graph.register_initializer(port)
    readers, tape = list(port.uses()), ir.tape.Tape()
    images = tape.op("Shape", [graph.inputs[0]], {"end": 1})
    columns = tape.op("Constant", [], {"value_ints": [row.shape[1]]})
    repeated = tape.op("Expand", [port, tape.op("Concat", [images, columns], {"axis": 0})])
    graph.insert_before(graph[0], tape.nodes)
    for node, index in readers:
        node.replace_input_with(index, repeated)


def settings_digest(spec: ModelSpec) -> str:
    """A digest of the settings that are built into a graph, to notice later edits of them."""
    outside_the_graph = {"labels", "preprocessing", "tile", "bands", "range", "tuning"}
    fields = spec.model_dump_json(exclude=outside_the_graph, exclude_defaults=True)
    canvas = "".join(f" {side}" for side in _fixed_canvas(spec) or ())
    return hashlib.sha256(f"{len(spec.labels)}{fields}{canvas}".encode()).hexdigest()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        exported = export_graph(load_model(sys.argv[1]))
    sys.stdout.buffer.write(exported)
