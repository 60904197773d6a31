"""The operators as citizens of PyTorch: registration, autograd, compilers, threads and streams."""

import pytest
import torch
import torchvision
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import roiserve_ops as ops
from testing.ops.calls import EVERY, operator, tensors_of
from testing.ops.poolers import POOLERS, every_pooler
from testing.ops.references import random_boxes

everywhere = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@everywhere
@pytest.mark.parametrize("name", EVERY)
def test_opcheck(name, where):
    tensors = tensors_of(name, where)
    differentiable = {"select_from_grids": 0, "deform_conv2d": 0, "deform_pyramid_roi_align": 1}
    for tensor in tree_leaves(tensors[: differentiable.get(name)]):
        tensor.requires_grad_(tensor.ndim == 4)
    results = torch.library.opcheck(operator(name), (*tensors, *EVERY[name].values()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", POOLERS)
def test_first_and_second_derivatives(name):
    maps, boxes = torch.randn(1, 8, 3, 4, dtype=torch.float64, requires_grad=True), random_boxes(3)
    assert torch.autograd.gradcheck(lambda x: POOLERS[name](x, [boxes], 0.03), maps)
    if name not in ("roi_pool", "grid_max"):
        assert torch.autograd.gradgradcheck(lambda x: POOLERS[name](x, [boxes], 0.03), maps)
        return
    with pytest.raises(RuntimeError, match="roi_pool has no second derivative"):
        torch.autograd.functional.hessian(
            lambda x: POOLERS[name](x, [boxes], 0.03).square().sum(), maps
        )


def test_offsets_have_a_first_derivative_and_refuse_a_second():
    maps = torch.randn(1, 8, 5, 5, dtype=torch.float64, requires_grad=True)
    offset, boxes = torch.randn(3, 4, 2, 1).double().requires_grad_(), [random_boxes(3)]

    def pool(maps, offset):
        return ops.deform_ps_roi_pool(maps, boxes, offset, (3, 2), 0.03, 2)

    assert torch.autograd.gradcheck(pool, (maps, offset))
    loss = pool(maps, offset).square().sum()
    for grad in torch.autograd.grad(loss, (maps, offset), create_graph=True):
        with pytest.raises(RuntimeError, match="offset has no second derivative"):
            torch.autograd.grad(grad.sum(), offset, retain_graph=True)


@pytest.mark.slow
@everywhere
def test_everything_compiles_as_one_graph(where):
    limits = {"iou_threshold": 0.5, "pre_nms_top_n": 30, "post_nms_top_n": 4}

    def everything(maps, boxes, offset):
        scores = boxes[:, 0]
        return (
            *(pool(maps, [boxes], 0.05) for pool in POOLERS.values()),
            ops.deform_ps_roi_pool(maps, [boxes], offset, 2, 0.05),
            ops.nms(boxes, scores, 0.3),
            ops.batched_nms(boxes, scores, scores.long() % 2, 0.3),
            *ops.select_boxes(boxes[None], scores[None], **limits),
            *ops.soft_select_boxes(boxes[None], scores[None], sigma=0.5, **limits),
            *ops.propose(scores[None], boxes[None] / 200, boxes, boxes[:1, 2:], **limits),
        )

    def with_gradients(function, maps, boxes, offset):
        results = function(maps, boxes, offset)
        loss = sum(result.square().sum() for result in results if result.requires_grad)
        return results, torch.autograd.grad(loss, (maps, offset))

    # Inductor needs a C++ toolchain and a minute for the glue between our operators.
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, side in ((6, 7), (11, 9)):
        maps, offset = torch.randn(1, 8, side, side), torch.randn(count, 2, 2, 2)
        tensors = [tensor.to(where) for tensor in (maps, random_boxes(count), offset)]
        tensors[0].requires_grad_(), tensors[2].requires_grad_()
        assert_close(with_gradients(compiled, *tensors), with_gradients(everything, *tensors))


@pytest.mark.slow
def test_inductor_agrees_with_the_fakes_strides():
    def pool(maps, rois):
        return ops.roi_align(maps, rois, 2, 0.05)

    maps, rois = tensors_of("roi_align")
    both = [f(maps.requires_grad_(), rois) for f in (torch.compile(pool, fullgraph=True), pool)]
    assert_close(
        *([tensor, *torch.autograd.grad(tensor, maps, both[0].detach())] for tensor in both)
    )


@everywhere
@every_pooler
def test_autocast_keeps_the_maps_dtype_and_the_boxes_precision(pool, where):
    conv = torch.nn.Conv2d(3, 8, 1, device=where)
    boxes = [random_boxes(5, extent=900, largest=900).to(where)]
    with torch.autocast(where, torch.bfloat16):
        maps = conv(torch.randn(1, 3, 9, 9, device=where))
        pooled = pool(maps, boxes, 0.005)
    assert_close(pooled, pool(maps.float(), boxes, 0.005).bfloat16(), rtol=0, atol=0)
    pooled.sum().backward()
    assert conv.weight.grad.any()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("RoIPool", (2, 0.05)), ("RoIAlign", (2, 0.05, 2, True)), ("PSRoIAlign", (2, 0.05, 3))],
)
def test_layers_stand_in_for_torchvisions(name, settings):
    maps, boxes = torch.randn(3, 8, 9, 9), [random_boxes(2), random_boxes(0), random_boxes(3)]
    ours, theirs = (getattr(library, name)(*settings) for library in (ops, torchvision.ops))
    assert_close(ours(input=maps, rois=boxes), theirs(maps, boxes))
    assert repr(ours) == repr(theirs)


def test_other_layers_pass_on_their_settings():
    maps, rois, offset = tensors_of("deform_ps_roi_pool")
    levels = [maps, maps[..., ::2, ::2]]
    for layer, function, tensors, settings in (
        (ops.RoIAlignGrid, ops.roi_align_grid, (maps, rois), (3, 0.05, "max")),
        (ops.PSRoIPool, ops.ps_roi_pool, (maps, rois), (3, 0.05, 2)),
        (ops.DeformPSRoIPool, ops.deform_ps_roi_pool, (maps, rois, offset), (3, 0.05, 1, 2, 0.3)),
        (
            ops.PyramidRoIAlign,
            ops.pyramid_roi_align,
            (levels, rois),
            (3, [0.1, 0.05], 1, True, 3, 1),
        ),
    ):
        assert torch.equal(layer(*settings)(*tensors), function(*tensors, *settings))


@every_pooler
def test_gradients_are_the_same_at_any_thread_count(pool):
    maps, boxes = torch.randn(1, 400, 12, 12, requires_grad=True), [random_boxes(200)]
    threads, grads = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            pooled = pool(maps, boxes, 0.1)
            grads += torch.autograd.grad(pooled, maps, pooled.detach())
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(grad, grads[0]) for grad in grads)


@pytest.mark.gpu
@every_pooler
def test_cuda_gradients_repeat_when_asked_to(pool):
    maps = torch.randn(1, 400, 12, 12, device="cuda", requires_grad=True)
    pooled = pool(maps, [random_boxes(2000).cuda()], 0.1)
    try:
        torch.use_deterministic_algorithms(True)
        grads = [torch.autograd.grad(pooled, maps, pooled, retain_graph=True) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(grads, grads[:1] * 5, rtol=0, atol=0)


@everywhere
@pytest.mark.parametrize("channels_last", [False, True])
def test_maps_of_more_than_two_billion_values(tmp_path, where, channels_last):
    """On the CPU they lie in a sparse file, of which only the last image is touched.

    A GPU holds them and a regrouped copy, which in half precision come to 8 GiB. With fewer
    channels, the copy of the score maps would be padded.
    """
    shape = (2**31 // (32 * 64 * 64) + 2, *((64, 64, 32) if channels_last else (32, 64, 64)))
    if where == "cpu":
        maps = torch.from_file(str(tmp_path / "maps"), True, torch.Size(shape).numel()).view(shape)
    else:
        maps = torch.zeros(shape, dtype=torch.float16, device=where)
    maps = maps.permute(0, 3, 1, 2) if channels_last else maps
    maps[-1].normal_()
    boxes = random_boxes(4).to(where)
    rois = torch.nn.functional.pad(boxes, (1, 0), value=len(maps) - 1)
    for name in ("roi_pool", "roi_align", "ps_roi_pool"):
        assert_close(POOLERS[name](maps, rois, 0.4), POOLERS[name](maps[-1:], [boxes], 0.4))
    (tmp_path / "maps").unlink(missing_ok=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in EVERY if not name.endswith("nms")])
def test_cuda_graphs_capture_the_kernels(name):
    """Capture fails on any wait for the host, and misses work on another stream."""
    arguments = (*tensors_of(name, "cuda"), *EVERY[name].values())
    graph = torch.cuda.CUDAGraph()
    operator(name)(*arguments)
    with torch.cuda.graph(graph):
        captured = operator(name)(*arguments)
    tree_leaves(arguments)[0].mul_(0.5)
    graph.replay()
    assert_close(captured, operator(name)(*arguments))
