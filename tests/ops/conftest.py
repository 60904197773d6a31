import importlib.util
from functools import cache
from pathlib import Path

import pytest
import torch

import roiserve_ort
from roiserve_ops import _native
from testing.environment import SANITIZED

SIMD = ["baseline", "avx2", "avx512"][: _native.kernels.BEST_SIMD + 1]
CUDA = "emulated" if SANITIZED else "cuda"
CUDA_MARKS = () if SANITIZED else pytest.mark.gpu
VARIANTS = {  # the kernels that these leave out have their default variant
    CUDA: {},
    f"{CUDA}-other": {"pooling": "two_turns", "selection": "one_block"},
    f"{CUDA}-plain": {"pooling": "plain", "selection": "plain"},
}

_KERNEL_FIXTURES = {"device", "default_device", "cuda_device", "cpu_device", "ort_library"}


def pytest_collection_modifyitems(items):
    if SANITIZED:  # the other tests would only run the ordinary build again
        items[:] = [item for item in items if _KERNEL_FIXTURES.intersection(item.fixturenames)]


@cache
def sanitized_kernels():
    spec = importlib.util.spec_from_file_location("_kernels", SANITIZED)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.connect_to_torch(torch, _native.TORCH_LIBRARY)
    return module


@pytest.fixture
def ort_library():
    built = roiserve_ort.library_path()
    return Path(SANITIZED).with_name(built.name) if SANITIZED else built


def _route(name, monkeypatch):
    if SANITIZED:
        monkeypatch.setattr(_native, "kernels", sanitized_kernels())
        _native.kernels.emulate_cuda(name in VARIANTS)
    if name.startswith("emulated"):
        monkeypatch.setattr(_native, "uses_cuda_kernels", lambda tensor: True)
    kernels = _native.kernels
    if name in SIMD:
        kernels.limit_simd(SIMD.index(name))
    for kernel, variant in VARIANTS.get(name, {}).items():
        kernels.use_variant(kernel, variant)
    yield "cuda" if name.startswith("cuda") else "cpu"
    _native.kernels.limit_simd(kernels.BEST_SIMD)
    for kernel, (default, *_) in kernels.variants().items():
        kernels.use_variant(kernel, default)


@pytest.fixture(params=[*SIMD, *(pytest.param(name, marks=CUDA_MARKS) for name in VARIANTS)])
def device(request, monkeypatch):
    """Routes the operators to one set of kernels, and gives the device for their tensors."""
    yield from _route(request.param, monkeypatch)


@pytest.fixture(params=[SIMD[-1], pytest.param(CUDA, marks=CUDA_MARKS)])
def default_device(request, monkeypatch):
    """As `device`, with only the CPU's and CUDA's default kernels."""
    yield from _route(request.param, monkeypatch)


@pytest.fixture(params=[pytest.param(CUDA, marks=CUDA_MARKS)])
def cuda_device(request, monkeypatch):
    """As `device`, with only CUDA's default kernels."""
    yield from _route(request.param, monkeypatch)


@pytest.fixture(params=SIMD)
def cpu_device(request, monkeypatch):
    """As `device`, with only the CPU's kernels."""
    yield from _route(request.param, monkeypatch)
