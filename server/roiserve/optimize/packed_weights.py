"""Weights in the layout that oneDNN's kernel wants."""

import hashlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_Shared = TypeVar("_Shared")
_IN_USE = WeakValueDictionary[Hashable, Any]()


def get_or_create_shared(make: Callable[..., _Shared], *arguments: Any) -> _Shared:
    """`make(*arguments)`, or what an equal call gave, if that is still in use.

    Tensors count by their values. So models that have the same backbone hold it once, and so do two
    versions of one model.
    """
    key = (make, *(_digest(one) if isinstance(one, Tensor) else one for one in arguments))
    made: _Shared | None = _IN_USE.get(key)
    if made is None:
        made = _IN_USE[key] = make(*arguments)
    return made


def _digest(tensor: Tensor) -> Hashable:
    in_memory = tensor.detach().as_strided((tensor.numel(),), (1,))  # it is dense, in some order
    digest = hashlib.sha256(in_memory.view(torch.uint8).numpy().data).digest()
    return digest, tensor.dtype, tensor.shape, tensor.stride()


class PackedWeights:
    """A convolution's packed weights, cached by the input's shape.

    The shape decides oneDNN's kernel, and converting from the wrong packing made the backbone twice
    as slow. Many shapes lead to the same few layouts, so they share copies.
    """

    def __init__(self, pack: Callable[..., Tensor], weight: Tensor, *settings: Any) -> None:
        """`pack` takes the weight, the settings, and then the input's shape."""
        self.weight, self._pack = weight, partial(pack, weight, *settings)
        self._by_input: dict[tuple[int, ...], Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def for_input(self, input: Tensor) -> Tensor:
        key = (*input.shape, torch.get_num_threads())
        if key not in self._by_input:
            packed = self._pack(input.shape)
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._by_input[key] = self._by_layout.setdefault(layout, packed)
        return self._by_input[key]
