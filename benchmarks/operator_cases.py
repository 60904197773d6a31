"""What the operator benchmark times: detectors' shapes, on an image of 800 by 1,216."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torchvision.ops as peer
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder

import roiserve_ops as ops

HEIGHT, WIDTH = 800, 1216
Run = Callable[[], object]
Pool = Callable[..., Tensor]


class Case(NamedTuple):
    name: str
    traffic: int
    """The bytes of its inputs and outputs."""
    theirs: Run
    ours: Run
    ours_channels_last: Run | None = None


def boxes_in_image(count: int) -> Tensor:
    """Sides from 32 to 512 pixels, evenly on a log scale, as proposals have."""
    sides = 32 * 16 ** torch.rand(count, 1) * 2 ** (torch.rand(count, 2) - 0.5)
    corners = torch.rand(count, 2) * (torch.tensor([WIDTH, HEIGHT]) - sides)
    return torch.cat([corners, corners + sides], dim=1)


def scene(boxes: int, channels: int, stride: int) -> tuple[str, Tensor, dict[str, Any]]:
    """A title, maps, and the arguments that every pooling function takes."""
    maps = torch.randn(1, channels, HEIGHT // stride, WIDTH // stride)
    rois = functional.pad(boxes_in_image(boxes), (1, 0))
    title = f"{boxes:,} on {'x'.join(map(str, maps.shape[1:]))}"
    return title, maps, {"boxes": rois, "output_size": 7, "spatial_scale": 1 / stride}


def _forward(pool: Pool, levels: Sequence[Tensor]) -> Run:
    return partial(pool, *levels)


def _backward(pool: Pool, levels: Sequence[Tensor], also: Sequence[Tensor] = ()) -> Run:
    leaves = [maps.detach().requires_grad_() for maps in levels]
    pooled = pool(*leaves)
    grad = torch.randn_like(pooled)
    return partial(torch.autograd.grad, pooled, [*leaves, *also], grad, retain_graph=True)


def _forward_and_backward(
    name: str, theirs: Pool, ours: Pool, *levels: Tensor, also: Sequence[Tensor] = ()
) -> Iterator[Case]:
    """`also` are further tensors of ours that need a gradient."""
    traffic = sum(tensor.nbytes for tensor in (*levels, ours(*levels)))
    layouts = (levels, [maps.contiguous(memory_format=torch.channels_last) for maps in levels])
    yield Case(
        name, traffic, _forward(theirs, levels), *(_forward(ours, layout) for layout in layouts)
    )
    our_runs = (_backward(ours, layout, also) for layout in layouts)
    yield Case(f"{name}, backward", traffic, _backward(theirs, levels), *our_runs)


def _as_under_autocast(pool: Pool, dtype: torch.dtype) -> Pool:
    """torchvision takes float32 boxes only with float32 maps, so autocast widens the maps."""
    if dtype == torch.float32:
        return pool
    return lambda *levels: pool(*(maps.float() for maps in levels)).to(dtype)


def torchvision_cases(dtype: torch.dtype = torch.float32) -> Iterator[Case]:
    """The operators that torchvision has too. `dtype` is the maps'."""

    def same_operator(name: str, title: str, maps: Tensor, **arguments: Any) -> Iterator[Case]:
        theirs, ours = (partial(getattr(library, name), **arguments) for library in (peer, ops))
        title, maps = f"`{name}`, {title}", maps.to(dtype)
        return _forward_and_backward(title, _as_under_autocast(theirs, dtype), ours, maps)

    for title, maps, shared in (scene(1000, 256, 8), scene(300, 512, 16)):
        yield from same_operator("roi_pool", title, maps, **shared)
        yield from same_operator("roi_align", title, maps, **shared, sampling_ratio=2)
        yield from same_operator("roi_align", f"{title}, adaptive", maps, **shared, aligned=True)
    yield from _pyramid(dtype)
    for title, maps, shared in (scene(300, 21 * 49, 16), scene(300, 81 * 49, 16)):
        yield from same_operator("ps_roi_pool", title, maps, **shared)
        yield from same_operator("ps_roi_align", title, maps, **shared, sampling_ratio=2)
    if dtype == torch.float32:
        yield from _suppression()


def _suppression() -> Iterator[Case]:
    boxes, scores, labels = boxes_in_image(6000), torch.rand(6000), torch.randint(20, (6000,))
    for name, title, tensors, threshold in (
        ("nms", "6,000", (boxes, scores), 0.7),
        ("batched_nms", "6,000 in 20 classes", (boxes, scores, labels), 0.5),
    ):
        runs = (partial(getattr(library, name), *tensors, threshold) for library in (peer, ops))
        yield Case(f"`{name}`, {title}", sum(tensor.nbytes for tensor in tensors), *runs)


def _pyramid(dtype: torch.dtype) -> Iterator[Case]:
    strides, boxes = (4, 8, 16, 32), [boxes_in_image(1000)]
    scales = [1 / stride for stride in strides]
    multiscale = peer.MultiScaleRoIAlign(list("2345"), 7, 2)

    def theirs(*maps: Tensor) -> Tensor:
        pooled: Tensor = multiscale(dict(zip("2345", maps, strict=True)), boxes, [(HEIGHT, WIDTH)])
        return pooled

    return _forward_and_backward(
        "`pyramid_roi_align`, 1,000 on 4 levels",
        _as_under_autocast(theirs, dtype),
        lambda *maps: ops.pyramid_roi_align(maps, boxes, 7, scales, 2),
        *(torch.randn(1, 256, HEIGHT // stride, WIDTH // stride).to(dtype) for stride in strides),
    )


def convolution_scenes() -> Iterator[tuple[str, dict[str, Any]]]:
    """Titles and arguments for version 2 in ResNet-50's last three stages, and in a ResNeXt's."""
    stages = [(128, 8, 1), (256, 16, 1), (512, 32, 1), (256, 8, 32), (512, 16, 32)]
    for (channels, reduction, groups), stride in product(stages, (1, 2)):
        cells = (HEIGHT // reduction, WIDTH // reduction)
        maps = torch.randn(1, channels, *(side * stride for side in cells))
        title = f"`deform_conv2d`, {'x'.join(map(str, maps.shape[1:]))}"
        title += f", {groups} groups" * (groups > 1) + ", stride 2" * (stride > 1)
        tensors = {
            "input": maps,
            "offset": torch.randn(1, 18, *cells),
            "weight": torch.randn(channels, channels // groups, 3, 3) / 50,
            "bias": torch.randn(channels),
            "mask": torch.rand(1, 9, *cells),
        }
        yield title, tensors | {"stride": [stride] * 2, "padding": [1, 1], "dilation": [1, 1]}


def convolution_cases(dtype: torch.dtype = torch.float32) -> Iterator[Case]:
    """On CUDA both are torchvision's kernel, so the difference is our conversions."""
    for title, arguments in convolution_scenes():
        tensors = {name: x.to(dtype) for name, x in arguments.items() if isinstance(x, Tensor)}
        channels_last = {
            name: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
            for name, x in tensors.items()
        }
        layouts: list[dict[str, Any]] = [arguments | tensors, arguments | channels_last]
        runs = [partial(ops.deform_conv2d, **layout) for layout in layouts]
        traffic = sum(tensor.nbytes for tensor in (*tensors.values(), runs[0]()))
        yield Case(title, traffic, partial(peer.deform_conv2d, **layouts[0]), *runs)


def mmcv_cases() -> Iterator[Case]:
    """mmcv's operators, beside the plain forms that torchvision has."""
    strides, boxes = (4, 8, 16, 32), [boxes_in_image(1000)]
    levels = [torch.randn(1, 256, HEIGHT // stride, WIDTH // stride) for stride in strides]
    channels_last = [maps.contiguous(memory_format=torch.channels_last) for maps in levels]
    arguments = (boxes, torch.randn(1000, 2, 7, 7) / 10, 7, [1 / stride for stride in strides], 2)
    multiscale = peer.MultiScaleRoIAlign(list("2345"), 7, 2)
    yield Case(
        "`deform_pyramid_roi_align`, 1,000 on 4 levels",
        sum(maps.nbytes for maps in levels) + 4 * 1000 * 256 * 49,
        partial(multiscale, dict(zip("2345", levels, strict=True)), boxes, [(HEIGHT, WIDTH)]),
        *(partial(ops.deform_pyramid_roi_align, x, *arguments) for x in (levels, channels_last)),
    )
    candidates = (boxes_in_image(6000), torch.rand(6000), torch.randint(20, (6000,)))
    soft = partial(ops.soft_select_boxes, *(tensor[None] for tensor in candidates), sigma=0.5)
    yield Case(
        "`soft_select_boxes`, 6,000 in 20 classes to 100",
        sum(tensor.nbytes for tensor in candidates),
        partial(peer.batched_nms, *candidates, 0.5),
        partial(soft, iou_threshold=0.5, pre_nms_top_n=6000, post_nms_top_n=100),
    )


def other_cases() -> Iterator[Case]:
    """The rest, beside the torchvision calls that come nearest in work."""
    yield from _grids()
    yield from _deformable(peer.roi_align, *scene(300, 512, 16), group_size=1)
    yield from _deformable(peer.ps_roi_align, *scene(300, 21 * 49, 16), group_size=7)
    yield from _proposals()
    yield from mmcv_cases()


def _grids() -> Iterator[Case]:
    title, maps, shared = scene(300, 512, 16)
    points = partial(peer.roi_align, **shared | {"output_size": 8}, sampling_ratio=1)
    rivals: dict[Any, Pool] = {
        None: partial(peer.roi_align, **shared, sampling_ratio=1),
        "avg": lambda maps: functional.avg_pool2d(points(maps), 2, 1),
        "max": lambda maps: functional.max_pool2d(points(maps), 2, 1),
    }
    for pool, theirs in rivals.items():
        name = f"`roi_align_grid`{f' {pool}' if pool else ''}, {title}"
        yield from _forward_and_backward(
            name, theirs, partial(ops.roi_align_grid, **shared, pool=pool), maps
        )


def _deformable(
    rival: Pool, title: str, maps: Tensor, shared: dict[str, Any], group_size: int
) -> Iterator[Case]:
    offset = torch.randn(len(shared["boxes"]), 2, 7, 7, requires_grad=True)
    ours = partial(ops.deform_ps_roi_pool, **shared, offset=offset, group_size=group_size)
    theirs = partial(rival, **shared, sampling_ratio=4)
    return _forward_and_backward(
        f"`deform_ps_roi_pool`, {title}", theirs, ours, maps, also=[offset]
    )


def _proposals() -> Iterator[Case]:
    anchors = boxes_in_image(HEIGHT * WIDTH // 16**2 * 9)
    logits, deltas = torch.randn(2, len(anchors)), torch.randn(2, len(anchors), 4) / 5
    sizes = torch.tensor([[HEIGHT, WIDTH]] * 2).float()
    coder = BoxCoder((1.0, 1.0, 1.0, 1.0))

    def theirs(before: int) -> list[Tensor]:
        proposals = []
        for best, indices, moves in zip(*logits.topk(before), deltas, strict=True):
            moved = coder.decode_single(moves[indices], anchors[indices])
            moved = peer.clip_boxes_to_image(moved, (HEIGHT, WIDTH))
            proposals.append(moved[peer.nms(moved, best, 0.7)[:300]])
        return proposals

    ours = partial(ops.propose, logits, deltas, anchors, sizes, iou_threshold=0.7)
    for before in (1000, 6000):
        yield Case(
            f"`propose`, 2 x {len(anchors):,} to {before:,} to 300",
            logits.nbytes,
            partial(theirs, before),
            partial(ours, pre_nms_top_n=before, post_nms_top_n=300),
        )


def build_on_device(device: torch.device, cases: Iterator[Case]) -> Iterator[Case]:
    """Makes each case on a device, whose mode is left again because it slows every call."""
    while True:
        with device:
            case = next(cases, None)
        if case is None:
            return
        yield case
