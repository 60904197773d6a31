"""The two passes of a batch on a GPU: one finds the boxes, and one runs the instance heads.

Only the host knows how many rows need a mask or keypoints, once it has the boxes. By then the next
batch may have overwritten the backbone's maps. So the first pass also pools every row's features,
which costs little, and the second takes the rows that it needs from those.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from roiserve.engines.pytorch.cuda_graphs import GraphCache, GraphPool
from roiserve.engines.pytorch.overflow import OverflowCheck
from roiserve.engines.pytorch.stage_timer import StageCallback, stage_hooks
from roiserve.models.detector import Detector, ImageBatch
from roiserve.models.layers.boxes import boxes_to_rois
from roiserve.models.two_stage.instance_heads import InstanceHead
from roiserve.optimize.roi_chunks import chunk_sizes

_MIN_CHUNK, _MAX_CHUNK = 8, 128


def _instance_heads(detector: Detector) -> list[InstanceHead]:
    return [cast(InstanceHead, detector.get_submodule(name)) for name, _ in detector.extra_outputs]


def box_pass(detector: Detector, overflow: OverflowCheck, pool: GraphPool | None) -> GraphCache:
    """Maps an `ImageBatch`'s pixels, sizes and class mask to the packed, flagged detections.

    If the detector has instance heads, their inputs follow, each with N * K rows: the ROIs, the
    labels, and each head's pooled features.
    """
    heads = _instance_heads(detector)

    def find_boxes(inputs: Sequence[Tensor], on_stage_end: StageCallback) -> list[Tensor]:
        overflow.begin()
        with stage_hooks(detector, on_stage_end):
            kept, features = detector.find_boxes(ImageBatch(*inputs))
        head_inputs = [boxes_to_rois(kept.boxes), kept.labels.flatten()] if heads else []
        for head in heads:
            head_inputs.append(head.pool(features, head_inputs[0]))
            on_stage_end(head.output.name)
        return [overflow.append_flag(kept.packed()), *head_inputs]

    return GraphCache(find_boxes, pool)


class InstancePass:
    """Runs the instance heads on some of a batch's rows, in chunks of a few sizes."""

    def __init__(self, detector: Detector, overflow: OverflowCheck, pool: GraphPool | None) -> None:
        heads = _instance_heads(detector)

        def predict(head_inputs: Sequence[Tensor], on_stage_end: StageCallback) -> list[Tensor]:
            overflow.begin()
            rois, labels, *pooled_by_head = head_inputs
            columns = []
            for head, pooled in zip(heads, pooled_by_head, strict=True):
                columns.append(head.predict(pooled, rois, labels).reshape(len(rois), -1))
                on_stage_end(head.output.name)
            return [overflow.append_flag(torch.cat(columns, dim=1))]

        self._graphs = GraphCache(predict, pool)
        self.is_prepared = not heads

    def prepare(self, head_inputs: Sequence[Tensor]) -> None:
        """Prepares each size of chunk. These depend on neither the canvas nor the batch's size."""
        rows_for_every_size = 2 * _MAX_CHUNK - _MIN_CHUNK
        for size in chunk_sizes(rows_for_every_size, _MIN_CHUNK, _MAX_CHUNK):
            rows = torch.zeros(size, dtype=torch.int64, device=head_inputs[0].device)
            chunk = [tensor[rows] for tensor in head_inputs]
            self._graphs.capture(chunk)
            self._graphs(chunk, lambda stage: None)
        self.is_prepared = True

    def __call__(
        self, head_inputs: Sequence[Tensor], rows: Tensor, on_stage_end: StageCallback
    ) -> Tensor:
        """Gives the heads' flat, flagged values [M, ...] for rows [M], which are on the host."""
        device = head_inputs[0].device
        sizes = chunk_sizes(len(rows), _MIN_CHUNK, _MAX_CHUNK)
        padded = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
        padded[: len(rows)], padded[len(rows) :] = rows, rows[-1]
        values = []
        for chunk_rows in torch.split(padded.to(device, non_blocking=True), sizes):
            (packed_with_flag,) = self._graphs(
                [tensor[chunk_rows] for tensor in head_inputs], on_stage_end
            )
            values.append(packed_with_flag.clone())  # the next chunk may overwrite it
        return torch.cat(values)[: len(rows)]
