"""One tiny call of each operator, forward and backward: few enough for NVIDIA's sanitizers."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from roiserve_ops import _native
from testing.ops import calls


def results_and_gradient(name, tensors):
    maps = tree_leaves(tensors)[0]
    is_pooling = "roi" in name
    maps.requires_grad_(is_pooling)
    results = tree_leaves(calls.operator(name)(*tensors, **calls.EVERY[name]))
    return [*results, *(torch.autograd.grad(results[0].sum(), maps) if is_pooling else ())]


@pytest.mark.parametrize("name", calls.EVERY)
def test_each_operator_gives_the_plain_cpu_kernels_results(device, name, monkeypatch):
    tensors = calls.tensors_of(name)
    actual = results_and_gradient(name, tree_map(lambda one: one.clone().to(device), tensors))
    monkeypatch.undo()  # from the emulator and the sanitizers, back to the plain CPU kernels
    _native.kernels.limit_simd(0)
    assert_close(actual, results_and_gradient(name, tensors), check_device=False)
