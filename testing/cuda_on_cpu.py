"""Stand-ins for `torch.cuda`'s streams, events and graphs, so that `CudaEngine` runs on a CPU.

This is for the engine's values, which `testing/mock_cuda` cannot show. That checks everything else.

A graph keeps the operators that ran during its capture, with the very tensors that they read and
wrote. So, like a real one, it sees new input only in its own buffers, and runs no Python again.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from roiserve.engines.pytorch import cuda, cuda_graphs, cuda_passes


class Stream(nullcontext):
    def __init__(self, *_):
        super().__init__()

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Pool:
    id, allocating = None, nullcontext

    def __init__(self, device):
        pass


class Event:
    def __init__(self, **_):
        pass

    def record(self):
        pass

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1.0


class Graph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        self._calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, arguments=(), settings=None):
        results = operator(*arguments, **settings or {})
        self._calls.append((operator, arguments, settings or {}, results))
        return results

    def replay(self):
        for operator, arguments, settings, results in self._calls:
            again = operator(*arguments, **settings)
            for kept, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def _convolution_add_relu(input, weight, residual, alpha, bias, *geometry):
    """Its ReLU turns NaN into zero, as cuDNN's may."""
    sums = functional.conv2d(input.float(), weight.float(), bias.float(), *geometry)
    return torch.fmax(sums + alpha * residual, torch.zeros(())).to(input.dtype)


def _convolution_relu(input, weight, *rest):
    return _convolution_add_relu(input, weight, 0, 0, *rest)


def _in_float32(operator):
    """A GPU sums halves in float32, and a CPU is far faster that way."""

    def call(input, weight, bias=None, *rest):
        bias = None if bias is None else bias.float()
        return operator(input.float(), weight.float(), bias, *rest).to(input.dtype)

    return call


def install(monkeypatch):
    """Returns the device to give the engine."""
    stand_ins = {"Stream": Stream, "Event": Event, "CUDAGraph": Graph, "current_stream": Stream}
    stand_ins["set_device"] = lambda device: None
    stand_ins["set_per_process_memory_fraction"] = lambda share, device: None
    monkeypatch.setattr(cuda, "GraphPool", Pool)
    monkeypatch.setattr(cuda_passes, "_MAX_CHUNK", 16)  # a CPU is slow to prepare the larger ones
    monkeypatch.setattr(cuda_graphs, "_own_cublas_workspace", nullcontext)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", _convolution_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", _convolution_add_relu)
    for name in ("conv2d", "linear"):
        monkeypatch.setattr(functional, name, _in_float32(getattr(functional, name)))
    return torch.device("cpu")


def cases(names, everywhere, gpu_only):
    """Parametrises a test of the `gpu` fixture. The stand-ins are slow, so they run fewer."""

    def row(device, case, *marks):
        return pytest.param(device, *(case if isinstance(case, tuple) else [case]), marks=marks)

    rows = [row("on_cpu", case) for case in everywhere]
    rows += [row("real", case, pytest.mark.gpu) for case in (*everywhere, *gpu_only)]
    return pytest.mark.parametrize(f"gpu, {names}", rows, indirect=["gpu"])
