"""A GPU's kernels must give the CPU's answers."""

import pytest
import torch
from torch.utils._pytree import tree_map

import roiserve_ops
from roiserve.core.errors import ModelError
from roiserve.engines.autotune.self_check import check_kernels


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("rfcn", name) for name in ("ps_roi_align", "deform_ps_roi_pool", "propose")),
        *(("faster-rcnn", name) for name in ("roi_align", "pyramid_roi_align", "select_boxes")),
        *(("dpm", name) for name in ("shrink", "hog", "place_parts", "select_boxes")),
        ("yolov3", "select_from_grids"),
    ],
)
def test_the_self_check_refuses_a_kernel_that_disagrees(monkeypatch, family, name):
    check_kernels(torch.device("cpu"), family)
    real, signs = getattr(roiserve_ops, name), iter([1, -1])

    def faulty(first, *others, **settings):
        sign = next(signs)
        return real(tree_map(lambda tensor: tensor * sign, first), *others, **settings)

    monkeypatch.setattr(roiserve_ops, name, faulty)
    with pytest.raises(ModelError, match=f"refusing to run on cpu: its {name} kernel"):
        check_kernels(torch.device("cpu"), family)
