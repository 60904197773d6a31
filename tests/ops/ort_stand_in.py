"""ONNX Runtime's side of the C interface, over tensors, to run the CUDA operators without it.

`make check-ort-api` checks the slots and the layout that this reads from our header.
"""

import ctypes
import re
from ctypes import CFUNCTYPE, c_float, c_int, c_int64, c_size_t, c_void_p, string_at
from functools import cache
from pathlib import Path

import torch

_HEADER = Path(__file__).parents[2] / "ops/csrc/bindings/onnxruntime/api.h"
_WORD = ctypes.sizeof(c_void_p)
_DTYPES = {1: torch.float32, 6: torch.int32, 7: torch.int64}
_FIELDS = {"name": 2, "provider": 3, "type": 6, "count": 7, "destroy": 9, "create": 17, "run": 18}


def _put(address, value, kind=c_void_p):
    kind.from_address(address).value = value


def _call(op, field, *arguments, result=c_void_p):
    function = c_void_p.from_address(op + _WORD * _FIELDS[field]).value
    return CFUNCTYPE(result, *[c_void_p] * len(arguments))(function)(*arguments)


class _Host:
    """A value's handle is its place in `values`, from 1. Any other handle is just 1."""

    def __init__(self, library):
        self.ops, self.errors = {}, []
        self._table, self._callbacks = (c_void_p * 300)(), []
        for slot, name in re.findall(r"X\((\d+), (\w+),", _HEADER.read_text()):
            if method := getattr(self, name, None):
                self._table[int(slot)] = self._callback(method, method.__code__.co_argcount - 1)
        version = ctypes.create_string_buffer(b"stand-in")
        base = (c_void_p * 2)(
            self._callback(lambda _: ctypes.addressof(self._table), 1),
            self._callback(lambda: ctypes.addressof(version), 0),
        )
        register = CFUNCTYPE(c_void_p, c_void_p, c_void_p)(("RegisterCustomOps", library))
        assert not register(1, base)

    def _callback(self, function, arity):
        self._callbacks.append(CFUNCTYPE(c_void_p, *[c_size_t] * arity)(function))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def run(self, name, inputs, attributes):
        self.op, self.attributes = self.ops[name, "CUDAExecutionProvider"], attributes
        self.values, self.input_count = [one.contiguous() for one in inputs], len(inputs)
        self.device, self.scratch, self.outputs, self.held = inputs[0].device, {}, {}, 0
        node = c_void_p()
        if not _call(self.op, "create", self.op, 1, 1, ctypes.addressof(node)):
            _call(self.op, "run", node, 1)
            _call(self.op, "destroy", node)
        assert not self.scratch, "scratch memory was not freed"
        assert not self.held, "a handle was not released"
        if self.errors:
            raise RuntimeError(self.errors.pop())
        return [self.outputs[i] for i in range(_call(self.op, "count", self.op))]

    def CreateStatus(self, code, message):
        self.errors.append(string_at(message).decode())
        return 1

    def CreateCustomOpDomain(self, name, out):
        _put(out, 1)

    def CustomOpDomain_Add(self, domain, op):
        key = tuple(string_at(_call(op, field, op)).decode() for field in ("name", "provider"))
        self.ops[key] = op

    def AddCustomOpDomain(self, options, domain):
        pass

    def KernelInfoGetAttribute_float(self, info, name, out):
        _put(out, self.attributes[string_at(name).decode()], c_float)

    def KernelInfoGetAttribute_int64(self, info, name, out):
        _put(out, self.attributes[string_at(name).decode()], c_int64)

    def KernelInfoGetAttributeArray_float(self, info, name, out, size):
        self._give_list(name, out, size, c_float)

    def KernelInfoGetAttributeArray_int64(self, info, name, out, size):
        self._give_list(name, out, size, c_int64)

    def _give_list(self, name, out, size, kind):
        values = self.attributes[string_at(name).decode()]
        _put(size, len(values), c_size_t)
        if out:
            (kind * len(values)).from_address(out)[:] = values

    def KernelContext_GetInputCount(self, context, out):
        _put(out, self.input_count, c_size_t)

    def KernelContext_GetInput(self, context, index, out):
        _put(out, index + 1)

    def KernelContext_GetOutput(self, context, index, sizes, rank, out):
        dtype = _DTYPES[_call(self.op, "type", self.op, index, result=c_int)]
        shape = list((c_int64 * rank).from_address(sizes))
        self.outputs[index] = torch.full(shape, 77, dtype=dtype, device=self.device)
        self.values.append(self.outputs[index])
        _put(out, len(self.values))

    def GetTensorTypeAndShape(self, value, out):
        self.held += 1
        _put(out, value)

    def ReleaseTensorTypeAndShapeInfo(self, info):
        self.held -= 1

    def GetDimensionsCount(self, info, out):
        _put(out, self.values[info - 1].ndim, c_size_t)

    def GetDimensions(self, info, out, rank):
        (c_int64 * rank).from_address(out)[:] = self.values[info - 1].shape

    def GetTensorMutableData(self, value, out):
        _put(out, self.values[value - 1].data_ptr())

    def GetTensorMemoryInfo(self, value, out):
        _put(out, 1)

    def MemoryInfoGetId(self, memory, out):
        _put(out, self.device.index or 0, c_int)

    def KernelContext_GetGPUComputeStream(self, context, out):
        _put(out, torch.cuda.current_stream().cuda_stream if self.device.type == "cuda" else 0)

    def KernelContext_GetAllocator(self, context, memory, out):
        self.held += 1
        _put(out, 1)

    def ReleaseAllocator(self, allocator):
        self.held -= 1

    def KernelContext_GetScratchBuffer(self, context, memory, size, out):
        buffer = torch.full([size], 0xFF, dtype=torch.uint8, device=self.device)
        self.scratch[buffer.data_ptr()] = buffer
        _put(out, buffer.data_ptr())

    def AllocatorFree(self, allocator, address):
        del self.scratch[address]


@cache
def stand_in(library_copy):
    """The library keeps one host's table, so a real session must not share this file."""
    return _Host(ctypes.CDLL(str(library_copy)))
