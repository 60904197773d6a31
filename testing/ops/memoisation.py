"""Lets the cases of one test share a slow reference's result, whatever their device."""

import hashlib

import torch
from torch.utils._pytree import tree_leaves

_results = {}


def call_once(function, *arguments):
    """Calls `function`, unless it was called with equal arguments. Tensors compare by value."""
    key = (function, *map(_cache_key, tree_leaves(arguments)))
    if key not in _results:
        _results[key] = function(*arguments)
    return _results[key]


def _cache_key(argument):
    if not torch.is_tensor(argument):
        return argument
    return argument.shape, argument.dtype, hashlib.sha256(argument.numpy().tobytes()).digest()
