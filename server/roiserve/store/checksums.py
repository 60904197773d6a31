"""Checksums inside a folder's files, since a stalled copy leaves zeros that still parse.

A file that has none, as those of older releases and other programs do, is taken as it is.
"""

import hashlib
import json
from collections.abc import Mapping

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from roiserve.core.errors import ModelError

_KEY = "roiserve.sha256"
_LENGTH_BYTES = 8
_DAMAGED = "its checksum is wrong, so it is damaged or was not copied whole"
_HEX_DIGITS = 64
# An entry of ONNX's `metadata_props` on the wire, up to its value. Protobuf lets it be appended.
_GRAPH_ENTRY = b"\x72\x53\x0a\x0f" + _KEY.encode() + b"\x12\x40"


def save_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """A safetensors file, whose header holds the SHA-256 of all that follows it."""
    _, values = _split(save(dict(tensors)))
    file: bytes = save(dict(tensors), {_KEY: _checksum(values)})
    return file


def load_tensors(file: bytes) -> dict[str, Tensor]:
    """Raises `ModelError` with the cause."""
    try:
        tensors: dict[str, Tensor] = load(file)
    except SafetensorError as error:
        raise ModelError(str(error)) from error
    header, values = _split(file)
    stored = (json.loads(header).get("__metadata__") or {}).get(_KEY)
    if stored and stored != _checksum(values):
        raise ModelError(_DAMAGED)
    return tensors


def append_graph_checksum(graph: bytes) -> bytes:
    """An ONNX file, whose last entry of metadata holds the SHA-256 of all that comes before."""
    return graph + _GRAPH_ENTRY + _checksum(graph).encode()


def verify_graph_checksum(file: bytes) -> None:
    """Raises `ModelError` if the file's checksum is wrong."""
    end = len(file) - len(_GRAPH_ENTRY) - _HEX_DIGITS
    has_checksum = file.startswith(_GRAPH_ENTRY, end)
    if has_checksum and file[-_HEX_DIGITS:] != _checksum(memoryview(file)[:end]).encode():
        raise ModelError(_DAMAGED)


def _split(file: bytes) -> tuple[bytes, memoryview]:
    """A safetensors file's JSON header, and its tensors' bytes."""
    end = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
    return file[_LENGTH_BYTES:end], memoryview(file)[end:]


def _checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
