"""A plain eager call skips the dispatcher. Whatever needs the dispatcher must still get it."""

import sys

import numpy as np
import pytest
import torch
import torchvision
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import roiserve_ops as ops
from roiserve_ops._eager import choose_eager_test
from testing.ops.calls import tensors_of
from testing.ops.poolers import every_pooler


@pytest.fixture
def maps_and_rois():
    return tensors_of("roi_align")


def python_frames(call):
    call()
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_a_plain_call_takes_few_python_frames(maps_and_rois):
    assert python_frames(lambda: ops.roi_align(*maps_and_rois, 2)) <= 32


@every_pooler
def test_a_direct_call_equals_a_dispatched_one(pool, maps_and_rois):
    maps, rois = torch.randn(2, 8, 7, 8, requires_grad=True), maps_and_rois[1]

    def with_gradient():
        pooled = pool(maps, rois, 0.05)
        return pooled, torch.autograd.grad(pooled, maps, pooled.detach())

    direct = with_gradient()
    with torch.device("cpu"):  # a function mode
        assert_close(with_gradient(), direct, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_operators(kind, maps_and_rois):
    seen = []

    def record(self, function, types, arguments=(), keywords=None):
        seen.append(function)
        return function(*arguments, **keywords or {})

    hook = "__torch_dispatch__" if kind is TorchDispatchMode else "__torch_function__"
    maps, rois = maps_and_rois
    with type("Recorder", (kind,), {hook: record})():
        ops.roi_align(maps, rois, 2)
        ops.nms(rois[:, 1:], rois[:, 1], 0.5)
    assert {torch.ops.roiserve.roi_align.default, torch.ops.roiserve.nms.default} <= set(seen)


def test_a_tensor_subclass_gets_the_operator(maps_and_rois):
    maps, rois = maps_and_rois
    both = ops.roi_align(TwoTensor(maps, 2 * maps), rois, 2, 0.05)
    assert_close(both.b, ops.roi_align(2 * maps, rois, 2, 0.05))


def test_the_profiler_names_the_operator(maps_and_rois):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.roi_align(*maps_and_rois, 2)
    assert "roiserve::roi_align" in {event.name for event in profile.events()}


def test_vmap_and_lazily_negated_tensors(maps_and_rois):
    maps, rois = maps_and_rois
    pooled = ops.roi_align(maps, rois, 2, 0.05)
    mapped = torch.vmap(lambda one: ops.roi_align(one, rois, 2, 0.05))(torch.stack([maps, -maps]))
    assert_close(mapped, torch.stack([pooled, -pooled]))
    assert_close(ops.roi_align(maps._neg_view(), rois, 2, 0.05), -pooled)


def test_settings_may_be_numpy_numbers_or_tensors(maps_and_rois):
    expected = torchvision.ops.roi_align(*maps_and_rois, 2, 0.0625, 2, True)
    for settings in (
        (np.int64(2), np.float32(0.0625), np.int32(2), np.True_),
        (torch.Size([2, 2]), torch.tensor(0.0625), 2, 1),
    ):
        assert_close(ops.roi_align(*maps_and_rois, *settings), expected)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (ops.RoIPool(2, 0.05), "roi_pool"),
        (ops.RoIAlign(2, 0.05), "roi_align"),
        (ops.RoIAlignGrid(2, 0.05, "max"), "roi_align_grid"),
        (ops.PSRoIPool(2, 0.05), "ps_roi_pool"),
        (ops.PSRoIAlign(2, 0.05), "ps_roi_align"),
        (ops.DeformPSRoIPool(2, 0.05, (2, 1)), "deform_ps_roi_pool"),
        (ops.PyramidRoIAlign(2, [0.05, 0.03]), "pyramid_roi_align"),
    ],
)
def test_layers_trace_under_fx(layer, name):
    traced, tensors = torch.fx.symbolic_trace(layer), tensors_of(name)
    calls = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    assert calls == [getattr(ops, name)]
    assert torch.equal(traced(*tensors), layer(*tensors))


def test_a_pytorch_without_the_private_calls_goes_through_the_dispatcher(monkeypatch):
    assert choose_eager_test()([torch.ones(1)])
    monkeypatch.delattr(torch._C, "_dispatch_tls_local_include_set")
    assert not choose_eager_test()([torch.ones(1)])
