"""CUDA graphs: a function's launches, captured once for each shape of input and then replayed."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from roiserve.engines.pytorch.stage_timer import StageCallback

StagedFunction = Callable[[Sequence[Tensor], StageCallback], Sequence[Tensor]]
"""Maps tensors to tensors, and says when each of its stages has been queued."""


class GraphPool:
    """The memory that a model's graphs share with each other, and with its eager passes.

    They can share it because they follow one another on a stream, and none leaves anything there.
    `torch.cuda.MemPool` is not used, since freeing one during a capture aborts the process.
    """

    def __init__(self, device: torch.device) -> None:
        self.id = torch.cuda.graph_pool_handle()
        self._key = (device.index, self.id)
        # Beginning takes a reference to the pool. This first one lasts as long as we do.
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        torch._C._cuda_endAllocateToPool(*self._key)
        weakref.finalize(self, torch._C._cuda_releasePool, *self._key).atexit = False

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Takes this thread's new tensors from the pool."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        try:
            with _own_cublas_workspace():
                yield
        finally:
            torch._C._cuda_endAllocateToPool(*self._key)
            torch._C._cuda_releasePool(*self._key)


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Makes cuBLAS allocate a workspace inside the block, and give it back at the end.

    PyTorch keeps one for each stream. A graph that used it would outlive it, once another model's
    graph on that stream was freed.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _StaticBuffers:
    """The fixed addresses through which tensors enter or leave the graphs, outside their pool."""

    def __init__(self) -> None:
        self._flat: dict[int, Tensor] = {}

    def like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A view for each tensor. Those at one position share memory, if the largest came first."""
        views = []
        for position, tensor in enumerate(tensors):
            if position not in self._flat or len(self._flat[position]) < tensor.numel():
                self._flat[position] = tensor.new_empty(tensor.numel())
            layout = torch.empty_like(tensor, device="meta")
            views.append(self._flat[position].as_strided(layout.shape, layout.stride()))
        return views


class _Graph:
    """A function for one shape of input. Each stage is a graph, so that events can time it."""

    def __init__(
        self, function: StagedFunction, inputs: list[Tensor], outputs: list[Tensor], pool: GraphPool
    ) -> None:
        self.inputs, self._outputs, self._pool = inputs, outputs, pool
        self._stages: list[tuple[str, torch.cuda.CUDAGraph]] = []
        with _own_cublas_workspace():
            self._begin_capture()
            try:
                _copy(function(inputs, self._end_stage), to=outputs)
            except BaseException:
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    self._last.capture_end()
                raise
            self._last.capture_end()

    def _begin_capture(self) -> None:
        self._last = torch.cuda.CUDAGraph()
        # Other threads go on using the device, to load a model or to wait for a batch.
        self._last.capture_begin(self._pool.id, capture_error_mode="thread_local")

    def _end_stage(self, name: str) -> None:
        self._last.capture_end()
        self._stages.append((name, self._last))
        self._begin_capture()

    def replay(self, inputs: Sequence[Tensor], on_stage_end: StageCallback) -> list[Tensor]:
        _copy(inputs, to=self.inputs)
        for name, graph in self._stages:
            graph.replay()
            on_stage_end(name)
        self._last.replay()
        return self._outputs


def _copy(tensors: Sequence[Tensor], to: Sequence[Tensor]) -> None:
    for source, target in zip(tensors, to, strict=True):
        if source is not target:
            target.copy_(source)


class GraphCache:
    """A function with its graphs, which are found by the shape of its first input.

    It is always called on one stream. With no pool, it captures nothing.
    """

    def __init__(self, function: StagedFunction, pool: GraphPool | None) -> None:
        self._function, self._pool = function, pool
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._inputs, self._outputs = _StaticBuffers(), _StaticBuffers()

    def __call__(self, inputs: Sequence[Tensor], on_stage_end: StageCallback) -> Sequence[Tensor]:
        """Queues the function. The next call may overwrite what this one returns."""
        if graph := self._graphs.get(inputs[0].shape):
            return graph.replay(inputs, on_stage_end)
        if not self._pool:
            return self._function(inputs, on_stage_end)
        with self._pool.allocating():
            return self._function(inputs, on_stage_end)

    def capture(self, inputs: Sequence[Tensor]) -> None:
        """Adds a graph for inputs of this shape. Memory is best shared if the largest is first."""
        if not self._pool or inputs[0].shape in self._graphs:
            return
        static_inputs = self._inputs.like(inputs)
        _copy(inputs, to=static_inputs)
        # Libraries cannot make their plans during a capture, so an eager pass goes first.
        static_outputs = self._outputs.like(self(static_inputs, lambda stage: None))
        graph = _Graph(self._function, static_inputs, static_outputs, self._pool)
        self._graphs[inputs[0].shape] = graph

    def static_input(self, shape: tuple[int, ...]) -> Tensor | None:
        """Where the graph for this shape reads it from, if there is one. That saves a copy."""
        graph = self._graphs.get(shape)
        return graph.inputs[0] if graph else None
