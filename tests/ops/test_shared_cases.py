"""Other implementations' results, from ../shared/ops."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

from roiserve_ops import nms, propose, ps_roi_align, ps_roi_pool

ONE_PAST_THE_END = torch.tensor([0, 0, 1, 1])  # legacy boxes include their last pixel


@pytest.fixture
def cases(shared, device):
    def tensors(group):
        return {
            name: torch.tensor(value["data"], dtype=getattr(torch, value["dtype"]))
            .view(value["shape"])
            .to(device)
            for name, value in group.items()
        }

    def read(operator, count, variants=(None,)):
        every = json.loads((shared / "ops" / f"{operator}.json").read_text())
        chosen = [case for case in every if case["attrs"].get("variant") in variants]
        assert len(chosen) == count
        for case in chosen:
            print(case["name"])
            yield case["attrs"], tensors(case["inputs"]), tensors(case["outputs"]), case["atol"]

    return read


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("operator", "setting", "source"),
    [
        (ps_roi_pool, "group_size", ("psroi_pool", 7, ["rfcn"])),
        (ps_roi_align, "sampling_ratio", ("ps_roi_align", 2)),
    ],
)
def test_pooling(cases, operator, setting, source, layout):
    for attrs, inputs, outputs, atol in cases(*source):
        maps = inputs["input"].contiguous(memory_format=layout).requires_grad_()
        settings = (attrs["output_size"], attrs["spatial_scale"], attrs[setting])
        pooled = operator(maps, inputs["rois"], *settings)
        assert_close(pooled, outputs["output"], atol=atol, rtol=0)
        if "grad_output" in inputs:
            pooled.backward(inputs["grad_output"])
            assert_close(maps.grad, outputs["grad_input"], atol=atol, rtol=0)


def test_nms(cases, device):
    for attrs, inputs, outputs, _ in cases("nms", 6):
        boxes = inputs["boxes"] + attrs["offset"] * ONE_PAST_THE_END.to(device)
        kept = nms(boxes, inputs["scores"], attrs["iou_threshold"])
        assert kept.tolist() == outputs["keep"].tolist()


def legacy_anchors(attrs, rows, columns):
    base, stride, halves = attrs["base_size"], attrs["feature_stride"], []
    for ratio in attrs["ratios"]:
        width = math.floor(math.sqrt(base**2 / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        halves += [(width * scale / 2, height * scale / 2) for scale in attrs["scales"]]
    centres = [
        (x * stride + base / 2, y * stride + base / 2) for y in range(rows) for x in range(columns)
    ]
    return torch.tensor([(x - w, y - h, x + w, y + h) for x, y in centres for w, h in halves])


def test_proposals(cases, device):
    """The legacy layers' conventions are translated; the steps are the same."""
    for attrs, inputs, outputs, atol in cases("proposal", 5, ["mxnet", "openvino"]):
        height, width, scale = inputs["im_info"][0].tolist()
        scores = inputs["scores"].chunk(2, dim=1)[1].permute(0, 2, 3, 1).clone()
        scores[:, int(height) // attrs["feature_stride"] :] = -1
        scores[:, :, int(width) // attrs["feature_stride"] :] = -1
        mxnet = attrs["variant"] == "mxnet"
        selected = propose(
            scores.flatten(1),
            inputs["deltas"].permute(0, 2, 3, 1).reshape(1, -1, 4),
            legacy_anchors(attrs, *scores.shape[1:3]).to(device),
            inputs["im_info"][:, :2] - (0 if mxnet else 1),
            iou_threshold=attrs["nms_threshold"],
            pre_nms_top_n=attrs["pre_nms_top_n"],
            post_nms_top_n=attrs["post_nms_top_n"],
            min_size=attrs["min_size"] * scale - (0 if mxnet else 1),
        )
        # They fill a short result with repeats, or with undersized boxes of score 0.
        real = outputs["scores"] > 0
        rows = torch.arange(int(real.sum())) % int(selected.counts)
        boxes = selected.boxes[0, rows] - mxnet * ONE_PAST_THE_END.to(device)
        assert_close(selected.scores[0, rows], outputs["scores"][real], atol=atol, rtol=0)
        assert_close(boxes, outputs["rois"][real, 1:], atol=atol, rtol=0)
