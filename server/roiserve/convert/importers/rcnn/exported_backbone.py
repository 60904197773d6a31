"""Puts any torchvision model's backbone under our heads, in an ONNX graph."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN

import roiserve_ort
from roiserve.convert.importers.rcnn.assembly.assemble import ImportedModel
from roiserve.convert.importers.rcnn.assembly.load_weights import LUMA
from roiserve.core.errors import ModelError
from roiserve.models.detector import ImageBatch
from roiserve.store.folder import GRAPH_FILE, Model, save_spec

_PROBE_SIDE = 256
_OTHER_CANVAS = (224, 288)  # not the one that the exporter traces
_SCORE_TOLERANCE = 1e-3


class ExportedBackbone(nn.Module):
    """A model's own backbone, made to take RGB and to return a list of maps."""

    def __init__(self, model: FasterRCNN) -> None:
        super().__init__()
        self.backbone, channels = model.backbone, len(model.transform.image_mean)
        self.is_grey = channels == 1
        try:
            with torch.no_grad():
                maps = self._maps(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
        except Exception as error:  # it is the user's code
            raise ModelError(
                f"its backbone fails on an RGB or grey image of {_PROBE_SIDE} by {_PROBE_SIDE} "
                f"pixels, but must take any size ({error})"
            ) from error
        if not all(level.isfinite().all() for level in maps.values()):
            raise ModelError("its backbone gives NaN or infinity, so it could detect nothing")
        self.strides = {
            name: 2 ** round(math.log2(_PROBE_SIDE / level.shape[-2]))
            for name, level in maps.items()
        }
        """Each map's stride by its name, as torchvision infers it."""

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(self._maps(pixels).values())

    def _maps(self, pixels: Tensor) -> Mapping[str, Tensor]:
        if self.is_grey:
            pixels = (pixels * torch.tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        maps = self.backbone(pixels)
        return {"0": maps} if isinstance(maps, Tensor) else maps


def save_as_graph(imported: ImportedModel, out: Path) -> None:
    """Writes a folder with a graph and no weights, once the graph has given the right score."""
    import onnxruntime  # these two are slow to import

    from roiserve.convert.export import export_graph

    pixels = torch.randn(1, 3, *_OTHER_CANVAS, generator=torch.Generator().manual_seed(0))
    batch = ImageBatch(pixels, torch.tensor([_OTHER_CANVAS], dtype=torch.float32))
    options = roiserve_ort.register()
    options.log_severity_level = 3
    try:
        graph = export_graph(Model(out.name, imported.spec, imported.detector, digest=""))
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        (scores,) = session.run(
            ["scores"], {"pixels": pixels.numpy(), "sizes": batch.sizes.numpy()}
        )
    except Exception as error:  # the exporter's, ONNX Runtime's, or the backbone's own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"its backbone is not one of ours, and PyTorch cannot export it for images of any size "
            f"({cause:.300})"
        ) from error
    with torch.no_grad():
        best = imported.detector(batch._replace(row_limits=torch.zeros(1, 2))).scores[0, 0]
    if not abs(scores[0, 0] - float(best)) <= _SCORE_TOLERANCE:
        raise ModelError("its backbone computes something else once it is exported")
    (out / GRAPH_FILE).write_bytes(graph)
    save_spec(out, imported.spec)
