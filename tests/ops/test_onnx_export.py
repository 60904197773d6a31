"""From `torch.onnx.export` to a session in a process that has no PyTorch."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import roiserve_ops as ops
import roiserve_ort
from testing.ops.poolers import POOLERS
from testing.ops.references import random_boxes

LIMITS = {"iou_threshold": 0.6, "pre_nms_top_n": 40, "post_nms_top_n": 12}
WITHOUT_TORCH = """
import sys
import numpy, onnxruntime, roiserve_ort

model, inputs, outputs = sys.argv[1:]
session = onnxruntime.InferenceSession(model, roiserve_ort.register(), ["CPUExecutionProvider"])
numpy.savez(outputs, *session.run(None, dict(numpy.load(inputs))))
assert "torch" not in sys.modules
"""


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-0.2, 0.2, 27 * 8 * 9).view(27, 8, 3, 3))

    def forward(self, maps, rois, boxes, scores, labels, sizes):
        moves = maps[:, :1, ::2, ::2].repeat(1, 18, 1, 1)
        offset = (rois[:, 1:3, None, None] / 400).expand(-1, -1, 2, 2)
        return (
            ops.deform_conv2d(maps, moves, self.weight, stride=2, padding=1),
            ops.deform_conv2d(maps, moves, self.weight, None, 2, 1, mask=moves[:, :9].sigmoid()),
            ops.deform_pyramid_roi_align([maps, maps * 2], rois, offset, 2, [0.1, 0.05]),
            *ops.soft_select_boxes(boxes, scores, labels, **LIMITS, sigma=0),
            *ops.soft_select_boxes(boxes, scores, **LIMITS, sigma=0.5),
            *(pool(maps, rois, 0.1) for pool in POOLERS.values()),
            *ops.roi_pool(maps, rois, (3, 2), 0.1, return_argmax=True),
            ops.nms(boxes[0], scores[0], 0.6),
            ops.batched_nms(boxes[0], scores[0], labels[0].int(), 0.6),
            *ops.select_boxes(boxes, scores, **LIMITS),
            *ops.select_boxes(boxes, scores, labels, **LIMITS, min_score=0.3),
            *ops.propose(scores, boxes / 50, boxes[0], sizes, **LIMITS, min_size=2),
        )


def inputs(images, rows, columns, rois, candidates):
    return {
        "maps": torch.randn(images, 8, rows, columns),
        "rois": torch.cat([torch.randint(images, (rois, 1)), random_boxes(rois)], dim=1),
        # Whole numbers, so that some overlaps equal the threshold.
        "boxes": random_boxes(images, candidates, extent=6, largest=5).round(),
        "scores": torch.rand(images, candidates),
        "labels": torch.randint(3, (images, candidates)),
        "sizes": torch.tensor([[9, 11]] * images),
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "everything.onnx"
    example = inputs(2, 7, 9, 5, 30)
    free = {"maps": [0, 2, 3], "rois": [0], "sizes": [0]}
    shapes = {name: dict.fromkeys(free.get(name, [0, 1]), Dim.DYNAMIC) for name in example}
    torch.onnx.export(
        Everything().eval(), (), path, kwargs=example, dynamo=True, dynamic_shapes=shapes
    )
    return path


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 12, 5, 1, 300), (3, 4, 16, 40, 1), (2, 6, 6, 0, 0)])
def test_every_operator_runs_at_other_sizes_without_pytorch(exported, tmp_path, sizes):
    tensors = inputs(*sizes)
    np.savez(tmp_path / "in.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})
    files = (exported, tmp_path / "in.npz", tmp_path / "out.npz")
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *files], check=True)
    actual = list(map(torch.from_numpy, np.load(tmp_path / "out.npz").values()))
    assert_close(actual, list(Everything()(**tensors)))


@pytest.mark.slow
def test_half_precision_and_a_list_of_boxes_export():
    model = Function(lambda maps, *boxes: ops.roi_align(maps, boxes, 2, 0.1)).eval()
    tensors = (torch.randn(2, 3, 9, 9).half(), random_boxes(4), random_boxes(3))
    graph = torch.onnx.export(model, tensors, dynamo=True).model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    assert roiserve_ort.register(roiserve_ort.register(options)) is options
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), tensors, strict=True)}
    assert torch.equal(torch.from_numpy(session.run(None, feeds)[0]), model(*tensors))


def test_float64_is_narrowed_with_a_warning():
    model = Function(lambda maps, boxes: ops.roi_align(maps, [boxes], 2)).eval()
    with pytest.warns(UserWarning, match="input is float64"):
        torch.onnx.export(model, (torch.randn(1, 3, 9, 9).double(), random_boxes(4)), dynamo=True)
