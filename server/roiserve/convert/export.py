"""A whole detector as one ONNX graph, for any batch, and any canvas that the model has."""

import hashlib
import logging
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.export import Dim

from roiserve.core.errors import ModelError
from roiserve.core.images import RowLimit, Size
from roiserve.images.size_policy import FixedSizePolicy
from roiserve.models.detector import BOX_OUTPUTS, Detector, ImageBatch
from roiserve.spec import ModelSpec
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

    def forward(
        self, pixels: Tensor, sizes: Tensor, class_mask: Tensor, row_limits: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        batch = ImageBatch(pixels, sizes, class_mask, row_limits)
        return tuple(self.detector(batch).by_name().values())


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


def export_graph(model: Model) -> bytes:
    """Traces a graph whose inputs are `ImageBatch`'s fields, and whose outputs `Detections`'s."""
    fixed = _fixed_canvas(model.spec)
    optional = [torch.ones(2, len(model.spec.labels), dtype=torch.bool)]
    if model.detector.extra_outputs:
        optional.append(torch.tensor([RowLimit()] * 2))
    pixels = torch.zeros(2, 3, *(fixed or _EXAMPLE_CANVAS))
    example = (pixels, torch.full((2, 2), 100.0), *optional)
    images = {0: Dim("images")}
    canvas = {} if fixed else _canvas_axes(model.spec)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # of PyTorch's own internals
        program = torch.onnx.export(
            _ExportWrapper(model.detector).eval(),
            example,
            dynamo=True,
            dynamic_shapes=(images | canvas, *[images] * (len(example) - 1)),
            input_names=INPUT_NAMES[: len(example)],
            output_names=[*BOX_OUTPUTS, *(extra.name for extra in model.detector.extra_outputs)],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    for port, rows in zip(program.model.graph.inputs[2:], optional, strict=True):
        _set_default(program.model.graph, port, rows[:1])
    program.model.metadata_props[SETTINGS_KEY] = settings_digest(model.spec)
    program.model.metadata_props[WEIGHTS_KEY] = model.digest
    return append_graph_checksum(program.model_proto.SerializeToString())


def _fixed_canvas(spec: ModelSpec) -> Size | None:
    sizing = spec.preprocessing.sizing
    return sizing.size if isinstance(sizing, FixedSizePolicy) else None


def _canvas_axes(spec: ModelSpec) -> dict[int, Any]:
    if spec.preprocessing.sizing.canvas_step % PYRAMID_STEP:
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
    outside_the_graph = {"labels", "preprocessing", "tile", "bands", "range"}
    fields = spec.model_dump_json(exclude=outside_the_graph, exclude_defaults=True)
    canvas = "".join(f" {side}" for side in _fixed_canvas(spec) or ())
    return hashlib.sha256(f"{len(spec.labels)}{fields}{canvas}".encode()).hexdigest()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        exported = export_graph(load_model(sys.argv[1]))
    sys.stdout.buffer.write(exported)
