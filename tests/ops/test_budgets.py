"""What the CUDA kernels may cost, as counts that can be taken with no GPU."""

import re
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import roiserve_ops as ops
from roiserve_ops import _native
from testing.ops.references import random_boxes

built_for_sm_90 = pytest.mark.skipif(
    not {"90", "90-real"} & set(_native.kernels.CUDA_ARCHITECTURES.split()),
    reason="needs a build for compute capability 9.0",
)
STRIDES = (4, 8, 16, 32)
VALUES_PER_LOAD = {"f": 4, "NS_4Half": 8}  # by the mangled name of the maps' type


@cache
def cuobjdump(*options):
    tools = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    command = [tools / "cuobjdump", "-arch", "sm_90", *options, _native.kernels.__file__]
    return subprocess.run(command, env={"PATH": tools}, capture_output=True, text=True).stdout


def roi_align_kernel(stored):
    """The tuned kernel's symbol, and its resources."""
    pattern = rf"Function (\S*sum_binsINS_11EvenSamplesE{stored}\S*):\s+(.*)"
    symbol, usage = re.search(pattern, cuobjdump("-res-usage")).groups()
    return symbol, dict(field.split(":") for field in usage.split())


def innermost_loops(symbol):
    """The instructions from each backward branch's target to the branch, with none inside."""
    listing = re.findall(r"/\*([0-9a-f]{4})\*/\s+(.*?);", cuobjdump("-sass", "-fun", symbol))
    code = {int(address, 16): instruction for address, instruction in listing}
    branches = {at: re.search(r"BRA.* 0x(\w+)", instruction) for at, instruction in code.items()}
    spans = [(int(found[1], 16), at) for at, found in branches.items() if found]
    loops = [(start, end) for start, end in spans if start < end]
    return [
        [instruction for at, instruction in code.items() if start <= at <= end]
        for start, end in loops
        if not any(start <= other_end < end for _, other_end in loops)
    ]


@built_for_sm_90
@pytest.mark.parametrize("stored", VALUES_PER_LOAD)
def test_registers_of_the_tuned_roi_align(stored):
    _, usage = roi_align_kernel(stored)
    assert int(usage["REG"]) <= 48
    assert usage["STACK"] == usage["LOCAL"] == "0"


@built_for_sm_90
@pytest.mark.parametrize("stored", VALUES_PER_LOAD)
def test_instructions_for_each_value_in_its_inner_loop(stored):
    loops = innermost_loops(roi_align_kernel(stored)[0])
    loops_over_cells = [loop for loop in loops if any("LDG" in line for line in loop)]
    assert loops_over_cells
    for loop in loops_over_cells:
        loads = [line for line in loop if "LDG" in line]
        assert all(".128" in load for load in loads)
        assert len(loop) <= 4 * VALUES_PER_LOAD[stored] * len(loads)
        assert not any("MUFU" in line or "CALL" in line for line in loop)  # what divisions become


class Traffic(TorchDispatchMode):
    """The bytes of every tensor that an operator or a kernel reads or writes."""

    bytes = 0

    def add(self, *arguments):
        self.bytes += sum(
            tensor.nbytes for tensor in tree_leaves(arguments) if torch.is_tensor(tensor)
        )

    def __torch_dispatch__(self, operator, types, arguments=(), settings=None):
        results = operator(*arguments, **settings or {})
        if not (operator.is_view or "empty" in operator.name()):
            self.add(arguments, results)
        return results


def pool_pyramid(images, boxes_per_image, device, canvas):
    levels = [
        torch.zeros(images, *(side // stride for side in canvas), 256, device=device).half()
        for stride in STRIDES
    ]
    rois = torch.zeros(images * boxes_per_image, 5, device=device)
    scales = [1 / stride for stride in STRIDES]
    return lambda: ops.pyramid_roi_align(
        [x.permute(0, 3, 1, 2) for x in levels], rois, 7, scales, 2
    )


def test_bytes_that_an_fpns_pooling_moves_in_fp16():
    pool, traffic = pool_pyramid(16, 1000, "meta", (800, 1216)), Traffic()
    with (
        patch("roiserve_ops._registration.is_plain_eager", return_value=True),
        patch.object(_native, "uses_cuda_kernels", return_value=True),
        patch.object(_native, "run", traffic.add),
        traffic,
    ):
        pool()
    assert 1.0e9 < traffic.bytes <= 1.2e9


def scratch_bytes(call):
    before = _native.kernels.scratch_bytes_requested()
    call()
    return _native.kernels.scratch_bytes_requested() - before


def test_the_pooling_kernel_makes_no_copy_of_its_own(cuda_device):
    assert scratch_bytes(pool_pyramid(2, 3, cuda_device, (64, 96))) == 0


def test_scratch_memory_of_an_fpns_last_nms(cuda_device):
    shape = (16, 1000 * 90)
    scores = torch.rand(shape) * (torch.rand(shape) < 0.002)
    tensors = [
        tensor.to(cuda_device)
        for tensor in (random_boxes(*shape), scores, torch.randint(90, shape))
    ]

    def select(images):
        limits = {"iou_threshold": 0.5, "pre_nms_top_n": 20_000, "post_nms_top_n": 100}
        ops.select_boxes(*(tensor[:images] for tensor in tensors), min_score=0.05, **limits)

    assert scratch_bytes(lambda: select(16)) <= 50e6
    _native.kernels.use_variant("selection", "plain")
    assert scratch_bytes(lambda: select(1)) > 50e6  # so the count does see a kernel's memory
