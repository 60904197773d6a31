"""Other implementations' results, from ../shared/ops."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

from roiserve_ops import (
    deform_ps_roi_pool,
    deform_pyramid_roi_align,
    nms,
    propose,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_align_grid,
    roi_pool,
    roi_pool_backward,
    soft_select_boxes,
)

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
        kinds = (case["attrs"].get("variant", case["attrs"].get("mode")) for case in every)
        chosen = [case for case, kind in zip(every, kinds, strict=True) if kind in variants]
        assert len(chosen) == count
        for case in chosen:
            print(case["name"])
            yield case["attrs"], tensors(case["inputs"]), tensors(case["outputs"]), case["atol"]

    return read


POOLING = {  # file: operator, its further settings, the number of cases, and which
    "roi_pool": (roi_pool, [], 6, ["caffe"]),
    "roi_align": (roi_align, ["sampling_ratio", "aligned"], 12, ["avg"]),
    "roi_align_grid": (roi_align_grid, [], 2, [None]),
    "psroi_pool": (ps_roi_pool, ["group_size"], 7, ["rfcn"]),
    "ps_roi_align": (ps_roi_align, ["sampling_ratio"], 2, [None]),
    "deform_psroi_pool": (
        deform_ps_roi_pool,
        ["group_size", "sample_per_part", "trans_std"],
        14,
        [None],
    ),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("file", POOLING)
def test_pooling(cases, file, layout):
    operator, names, *which = POOLING[file]
    for attrs, inputs, outputs, atol in cases(file, *which):
        maps = inputs["input"].contiguous(memory_format=layout).requires_grad_()
        offset = inputs["offset"].requires_grad_() if "offset" in inputs else None
        tensors = (maps, inputs["rois"], *[offset] * (operator is deform_ps_roi_pool))
        settings = (attrs[name] for name in ("output_size", "spatial_scale", *names))
        pooled = operator(*tensors, *settings)
        results = {"output": pooled}
        if "grad_output" in inputs:
            pooled.backward(inputs["grad_output"])
            results["grad_input"] = maps.grad
        if "grad_offset" in outputs:
            results["grad_offset"] = offset.grad
        assert_close(results, outputs, atol=atol, rtol=0)


def test_mmcvs_deformable_pooling(cases):
    for attrs, inputs, outputs, atol in cases("deform_roi_pool", 5):
        maps, offset = inputs["input"].requires_grad_(), inputs["offset"] * attrs["gamma"]
        settings = (attrs["output_size"], [attrs["spatial_scale"]], attrs["sampling_ratio"])
        pooled = deform_pyramid_roi_align([maps], inputs["rois"], offset, *settings)
        pooled.backward(inputs["grad_output"])
        assert_close(pooled, outputs["output"], atol=atol, rtol=0)
        assert_close(maps.grad, outputs["grad_input"], atol=atol, rtol=0)


def test_backward_from_a_stored_argmax(cases):
    for attrs, inputs, outputs, atol in cases("roi_pool_backward", 2):
        stored = (inputs["grad_output"], inputs["rois"], inputs["argmax"], attrs["input_shape"])
        assert_close(roi_pool_backward(*stored), outputs["grad_input"], atol=atol, rtol=0)


def test_nms(cases, device):
    for attrs, inputs, outputs, _ in cases("nms", 6):
        boxes = inputs["boxes"] + attrs["offset"] * ONE_PAST_THE_END.to(device)
        kept = nms(boxes, inputs["scores"], attrs["iou_threshold"])
        assert kept.tolist() == outputs["keep"].tolist()


def test_soft_nms(cases):
    for attrs, inputs, outputs, atol in cases("soft_nms", 3):
        if attrs["method"] == "naive":  # which is not soft
            continue
        kept = soft_select_boxes(
            inputs["boxes"][None],
            inputs["scores"][None],
            iou_threshold=attrs["iou_threshold"],
            sigma=attrs["sigma"] if attrs["method"] == "gaussian" else 0,
            pre_nms_top_n=4,
            post_nms_top_n=4,
            min_decayed_score=attrs["min_score"],
        )
        assert kept.indices[0].tolist() == outputs["keep"].tolist()
        assert_close(kept.scores[0], outputs["scores"], atol=atol, rtol=0)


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
