"""The Open Inference Protocol, as far as its gRPC and REST forms are the same.

The dictionaries here have the protocol's own field names, so they suit messages and JSON alike.
"""

import math
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roiserve.api.options import OPTION_NAMES, parse_options
from roiserve.core.errors import RequestError, UnknownModelError, quoted
from roiserve.core.instances import MASKS
from roiserve.core.requests import Options
from roiserve.core.results import Result
from roiserve.scheduler.interface import ModelVersion
from roiserve.service.service import Service

VERSION = "1"  # clients expect a number; the digest is what tells weights apart
MAX_ID_LENGTH = 1024  # it is held until the reply, and admission does not count it
_PLATFORM = "roiserve"
_MAX_LABELS = 30_000
_CONFIG_TYPES = {"BYTES": "TYPE_STRING", "FP32": "TYPE_FP32"}
_LIST_OPTIONS = ("labels", "min_score")

_OUR_PARAMETERS = (*OPTION_NAMES, "timeout")
# What stock clients add, to a request or to a tensor. None of these changes what is found.
_IGNORED_PARAMETERS = frozenset(
    {
        *("binary_data", "binary_data_output", "binary_data_size", "content_type", "headers"),
        *("priority", "sequence_id", "sequence_start", "sequence_end"),
    }
)
_TRITON_PREFIX = "triton_"  # reserved for what its clients will add


class _TensorSpec(NamedTuple):
    """An input or an output. A size of -1 is the number of objects."""

    name: str
    datatype: str
    shape: tuple[int, ...]


_IMAGE = _TensorSpec("image", "BYTES", (1,))
_BOX_OUTPUTS = (
    _TensorSpec("boxes", "FP32", (-1, 4)),
    _TensorSpec("scores", "FP32", (-1,)),
    _TensorSpec("labels", "BYTES", (-1,)),
)
_BOX_NAMES = frozenset(tensor.name for tensor in _BOX_OUTPUTS)
_MASKS = _TensorSpec(MASKS, "BYTES", (-1,))  # each is the `counts` of COCO's RLE


class OutputTensor(NamedTuple):
    """One output of one result."""

    name: str
    values: NDArray[np.float32] | list[str]

    def header(self) -> dict[str, Any]:
        if isinstance(self.values, list):
            return {"name": self.name, "datatype": "BYTES", "shape": [len(self.values)]}
        return {"name": self.name, "datatype": "FP32", "shape": self.values.shape}

    def to_bytes(self) -> bytes:
        """Little-endian floats, or strings that each follow their length."""
        if isinstance(self.values, list):
            elements = map(str.encode, self.values)
            return b"".join(len(element).to_bytes(4, "little") + element for element in elements)
        return self.values.astype("<f4", copy=False).tobytes()

    def to_list(self) -> list[Any]:
        return self.values if isinstance(self.values, list) else self.values.ravel().tolist()


def server_metadata() -> dict[str, Any]:
    return {"name": _PLATFORM, "version": metadata.version("roiserve")}


def require_version(version: str) -> None:
    if version not in ("", VERSION):
        raise UnknownModelError(f"every model has the one version {VERSION}, not {quoted(version)}")


def find_model(service: Service, model: str, version: str) -> ModelVersion:
    require_version(version)
    return service.version(model)


def is_model_ready(service: Service, model: str, version: str) -> bool:
    """Whether a model takes requests. As in Triton, an unknown one is simply not ready."""
    is_known = model in service.scheduler.model_names and version in ("", VERSION)
    return is_known and service.health.is_ready()


def model_metadata(model: ModelVersion) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": _PLATFORM,
        "inputs": [_IMAGE._asdict()],
        "outputs": [tensor._asdict() for tensor in _output_specs(model)],
        "properties": {"model_digest": model.digest, "model_version": model.model_version},
    }


def model_config(model: ModelVersion) -> dict[str, Any]:
    """Triton's extension. `max_batch_size` is 0, since the server batches on its own."""

    def describe(tensor: _TensorSpec) -> dict[str, Any]:
        return {
            "name": tensor.name,
            "data_type": _CONFIG_TYPES[tensor.datatype],
            "dims": tensor.shape,
        }

    return {
        "name": model.name,
        "platform": _PLATFORM,
        "max_batch_size": 0,
        "input": [describe(_IMAGE)],
        "output": [describe(tensor) for tensor in _output_specs(model)],
    }


def model_index(service: Service, ready_only: bool) -> list[dict[str, str]]:
    """Triton's extension: the state of each model, and of each folder that cannot be loaded."""
    ready = {"state": "READY"}
    stopping = {"state": "UNAVAILABLE", "reason": "the server is stopping"}
    broken = {"state": "UNAVAILABLE", "reason": "it cannot be loaded; the log has the cause"}
    scheduler = service.scheduler
    states = dict.fromkeys(scheduler.model_names, ready if service.health.is_ready() else stopping)
    states |= dict.fromkeys(scheduler.broken_model_names, broken)
    return [
        {"name": name, "version": VERSION, **state}
        for name, state in states.items()
        if state is ready or not ready_only
    ]


def _output_specs(model: ModelVersion) -> list[_TensorSpec]:
    extras = (
        _MASKS if name == MASKS else _TensorSpec(name, "FP32", (-1, *shape))
        for name, shape in model.extra_outputs
    )
    return [*_BOX_OUTPUTS, *extras]


def validate_request(request: Any) -> None:
    """Checks an inference request, whose gRPC and REST forms have the same attributes."""
    if len(request.id or "") > MAX_ID_LENGTH:
        raise RequestError(f"id has more than {MAX_ID_LENGTH} characters")
    _require_known_parameters(request)
    _require_image_input(request.inputs)


def _require_known_parameters(request: Any) -> None:
    """Refuses a parameter that would be ignored, whether on a request or on one of its tensors."""
    if unknown := _custom_parameters(request).difference(_OUR_PARAMETERS):
        known = ", ".join(_OUR_PARAMETERS)
        raise RequestError(f"the parameters are {known}, not {quoted(min(unknown))}")
    for tensor in (*request.inputs, *(request.outputs or ())):
        if unknown := _custom_parameters(tensor):
            hint = "; give it to the request itself" if min(unknown) in _OUR_PARAMETERS else ""
            raise RequestError(
                f"the tensor {quoted(tensor.name)} takes no parameter {quoted(min(unknown))}{hint}"
            )


def _custom_parameters(message: Any) -> set[str]:
    names = set(message.parameters or ()) - _IGNORED_PARAMETERS
    return {name for name in names if not name.startswith(_TRITON_PREFIX)}


def _require_image_input(inputs: Sequence[Any]) -> None:
    if len(inputs) != 1 or inputs[0].name != _IMAGE.name:
        raise RequestError("there must be one input, named image")
    datatype, shape = inputs[0].datatype, inputs[0].shape
    if datatype != _IMAGE.datatype or len(shape) != 1 or shape[0] != 1:
        raise RequestError(
            f"image must be BYTES of shape [1], holding an image file, not "
            f"{quoted(datatype)} of shape {list(shape[:8])}"
        )


def read_raw_element(raw: bytes | memoryview) -> bytes:
    """The one element of a raw BYTES tensor."""
    if int.from_bytes(raw[:4], "little") != len(raw) - 4:
        raise RequestError("raw BYTES must start with their length, as 4 bytes, little-endian")
    return bytes(raw[4:])


def read_output_names(service: Service, model: str, request: Any) -> tuple[str, ...]:
    """The outputs that a request names, each once. None at all means every output."""
    names = tuple(dict.fromkeys(output.name for output in request.outputs or ()))
    if names:
        known = [tensor.name for tensor in _output_specs(service.version(model))]
        if unknown := [name for name in names if name not in known]:
            raise RequestError(f"the outputs are {', '.join(known)}, not {quoted(unknown[0])}")
    return names


def read_options(parameter: Callable[[str], object | None], outputs: Collection[str]) -> Options:
    """Reads a request's parameters. `parameter` gives one's value, if it was sent.

    `outputs` are those that the request names. If none is a mask or a keypoint, it gets boxes only.
    """
    # All are read as text, since the protocol has no lists, and its older clients have no floats.
    texts = {name: str(value) for name in OPTION_NAMES if (value := parameter(name)) is not None}
    lists = {name: _split(texts[name]) for name in _LIST_OPTIONS if name in texts}
    options = parse_options({**texts, **lists})
    extras = set(outputs) - _BOX_NAMES
    if options.boxes_only and extras:
        raise RequestError(f"boxes_only leaves out {min(extras)}, which is among the outputs")
    return options._replace(
        boxes_only=options.boxes_only or bool(outputs and not extras),
        queue_timeout=_queue_timeout(parameter("timeout")),
    )


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",", _MAX_LABELS)] if text else []


def _queue_timeout(microseconds: object | None) -> float:
    """In seconds. Triton's clients send it, with 0 for none."""
    try:
        return int(str(microseconds or 0)[:30]) / 1e6 or math.inf
    except ValueError:
        cause = f"timeout must be of type int, not {quoted(str(microseconds))}"
        raise RequestError(cause) from None


def output_tensors(result: Result, names: Sequence[str]) -> list[OutputTensor]:
    """The named outputs of a result, or all of them if none is named."""
    instances = result.instances
    columns: dict[str, NDArray[np.float32] | list[str]] = {
        "boxes": instances.boxes,
        "scores": instances.scores,
        "labels": instances.labels,
        **instances.extras,
    }
    if result.masks is not None:
        columns[MASKS] = list(result.masks)
    return [OutputTensor(name, columns[name]) for name in names or columns]


def response_parameters(result: Result) -> dict[str, str | int]:
    return {
        "model_digest": result.digest,
        "model_version": result.model_version,
        "width": result.size.width,
        "height": result.size.height,
    }
