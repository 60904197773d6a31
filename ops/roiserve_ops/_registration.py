"""One schema makes both a `torch.ops.roiserve` operator and a node of the ONNX domain `roiserve`.

The node has the operator's name. Its tensors are the inputs, a list of them last, and its other
arguments are the attributes.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ONNX_OPSET = 1


def is_exporting() -> bool:
    """To ONNX. PyTorch's own test imports two modules a call, so cheaper ones go first."""
    traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return traced and torch.onnx.is_in_onnx_export()


def define(
    schema: str, kernel: Callable[..., object], fake: Callable[..., Any], exports: bool = True
) -> Callable[..., Any]:
    """Registers an operator. The function returned calls it, or in an export writes its node."""
    name, parenthesis, signature = schema.partition("(")
    torch.library.define(f"roiserve::{name}", parenthesis + signature)
    torch.library.impl(f"roiserve::{name}", ("cpu", "cuda"), kernel)
    torch.library.register_fake(f"roiserve::{name}", fake)
    operator = getattr(torch.ops.roiserve, name).default

    def call(*arguments: Any) -> Any:
        if not is_exporting():
            return operator(*arguments)
        if not exports:
            raise RuntimeError(f"{name} does not export to ONNX")
        results = fake(*arguments)
        single = isinstance(results, Tensor)
        inputs, attributes = _inputs_and_attributes(operator._schema.arguments, arguments)
        outputs = onnx_node(name, inputs, attributes, [results] if single else results)
        return outputs[0] if single else tuple(outputs)

    return call


def refuse_derivative(name: str, fault: str) -> None:
    """For a backward operator. `once_differentiable` would let `autograd.grad` return zeros."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(fault)

    torch.library.register_autograd(f"roiserve::{name}", refuse)


def _inputs_and_attributes(
    declared: Sequence[Any], values: Sequence[Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    inputs, listed, attributes = {}, {}, {}
    for argument, value in zip(declared, values, strict=True):
        kind = str(argument.type)
        if kind == "List[Tensor]":
            listed = {f"{argument.name}[{i}]": tensor for i, tensor in enumerate(value)}
        elif "Tensor" not in kind:
            cast = float if "float" in kind else int
            attributes[argument.name] = list(map(cast, value)) if "List" in kind else cast(value)
        elif value is not None:
            inputs[argument.name] = value
    return inputs | listed, attributes


def onnx_node(
    name: str,
    inputs: Mapping[str, Tensor],
    attributes: Mapping[str, Any],
    results: Sequence[Tensor],
) -> list[Tensor]:
    """Outputs shaped and typed like `results`. The node itself works in float32 and int64."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError(f"{name} exports to ONNX only with dynamo=True")
    for argument, tensor in inputs.items():
        if tensor.dtype == torch.float64:
            warnings.warn(f"{argument} is float64, but in ONNX {name} is float32", stacklevel=2)
    if "iou_threshold" in attributes:
        attributes = {**attributes, "iou_threshold": _rounded_down(attributes["iou_threshold"])}
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"roiserve::{name}",
        [
            tensor.float() if tensor.is_floating_point() else tensor.long()
            for tensor in inputs.values()
        ],
        dict(attributes),
        dtypes=[torch.float32 if like.is_floating_point() else like.dtype for like in results],
        shapes=[like.shape for like in results],
        version=_ONNX_OPSET,
    )
    return [output.to(like.dtype) for output, like in zip(outputs, results, strict=True)]


def _rounded_down(threshold: float) -> float:
    """An attribute is a float32. An IoU is above this one exactly when it is above `threshold`."""
    nearest = np.float32(threshold)
    return float(
        np.nextafter(nearest, np.float32("-inf")) if float(nearest) > threshold else nearest
    )
