"""Reads checkpoint files without running the code that a pickle can name."""

import importlib
import io
import pickle
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from roiserve.core.errors import ModelError, quoted

# What builds tensors, arrays and plain containers. Nothing else is imported or called.
_ALLOWED = re.compile(
    r"torch\._utils\._rebuild_(tensor|tensor_v2|tensor_v3|parameter)"
    r"|torch\.(Size|device|b?float\d+|u?int\d+|bool)"
    r"|numpy\.dtype|numpy\._core\.(multiarray\.scalar|numeric\._frombuffer)"
    r"|collections\.OrderedDict|_codecs\.encode|builtins\.(dict|list|tuple|set|frozenset)"
)
_ONNX_START = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x3a\x42]")  # a version, and a next field
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[2:-1]


class Checkpoint(NamedTuple):
    contents: Any
    placeholders: list[str]
    """The classes and functions that the file names, and that were neither imported nor called."""


class _StubObject(dict[Any, Any]):
    """Stands in for any object, and for its class and its methods. It keeps only plain fields."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def _ignore(self, *_: Any) -> "_StubObject":
        return _StubObject()

    __call__ = add = append = extend = _ignore
    __hash__ = object.__hash__  # type: ignore[assignment]


def _restricted_pickle(placeholders: list[str]) -> Any:
    """A stand-in for the pickle module, which adds each name that it does not allow to a list."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = re.sub(r"^numpy\.core", "numpy._core", module)
            module = "builtins" if module == "__builtin__" else module
            full_name = f"{module}.{name}"
            if full_name == "numpy._core.multiarray._reconstruct":
                return lambda *_: np.empty(0)  # which the pickle then fills
            if full_name == "builtins.getattr":
                return lambda *_: _StubObject  # it may stand for a nested class
            if full_name == "torch.storage._load_from_bytes":
                return load_storage
            if _ALLOWED.fullmatch(full_name):
                return getattr(importlib.import_module(module), name)
            placeholders.append(full_name)
            return _StubObject

    def load(file: IO[bytes], **options: Any) -> Any:
        return Unpickler(file, **options).load()

    def load_storage(data: bytes) -> Any:
        """A plain pickle holds each tensor's values as a file of PyTorch's, which is a pickle."""
        return torch.load(io.BytesIO(data), "cpu", restricted, weights_only=False)

    restricted: Any = SimpleNamespace(__name__=__name__, Unpickler=Unpickler, load=load)
    return restricted


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads PyTorch's zip and older files, plain pickles and safetensors."""
    placeholders: list[str] = []
    try:
        with path.open("rb") as file:
            return Checkpoint(_read(path, file, _restricted_pickle(placeholders)), placeholders)
    except (ModelError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise ModelError(f"{path} is truncated or damaged ({quoted(str(error))})") from error


def _read(path: Path, file: IO[bytes], restricted: Any) -> Any:
    start = file.read(64)
    file.seek(0)
    if start[8:9] == b"{":
        return load_file(path)
    if start.startswith(b"PK") and _is_torchscript(path):
        raise ModelError(f"{path} is TorchScript, which is code. Save its state_dict() instead.")
    if start.startswith(b"PK") or (start[:1] == b"\x80" and _LEGACY_MAGIC in start):
        return torch.load(file, "cpu", restricted, weights_only=False, encoding="latin1")
    if start[:1] in (b"\x80", b"("):
        return restricted.load(file, encoding="latin1")
    if _ONNX_START.match(start):
        raise ModelError(
            f"{path} is a plain ONNX graph, which does not say which of its layers are which. "
            f"Import the checkpoint that it was exported from."
        )
    raise ModelError(f"{path} is not a checkpoint: neither a pickle, a zip nor safetensors")


def _is_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("constants.pkl") for name in archive.namelist())
