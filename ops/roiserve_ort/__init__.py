"""roiserve's operators for ONNX Runtime. Unlike `roiserve_ops`, this does not import PyTorch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

__all__ = ["library_path", "register"]

_LIBRARY = "libroiserve_ort.so"
_REGISTERED = "roiserve.registered"


def library_path() -> Path:
    """The custom-operator library, for C++ programs and Triton. It needs no Python."""
    for folder in __path__:  # an editable install has two
        if (path := Path(folder, _LIBRARY)).is_file():
            return path
    raise FileNotFoundError(f"{_LIBRARY} was not built: install roiserve again")


def register(options: "SessionOptions | None" = None) -> "SessionOptions":
    """Adds the operators to `options`, or to new options, and returns those."""
    if options is None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # in case we are the first to load it
        from onnxruntime import SessionOptions

        options = SessionOptions()
    try:
        options.get_session_config_entry(_REGISTERED)  # a second time would fail the session
    except RuntimeError:
        options.register_custom_ops_library(str(library_path()))
        options.add_session_config_entry(_REGISTERED, "1")
    return options
