"""Loads a MATLAB file in a child process, since a damaged one can crash SciPy's reader."""

from functools import partial
from pathlib import Path
from typing import Any

from roiserve.convert.importers.resource_limits import (
    ResourceLimitError,
    ResourceLimits,
    run_with_limits,
)
from roiserve.core.errors import ModelError

_RESOURCE_LIMITS = ResourceLimits(cpu_seconds=3, memory_bytes=256 << 20)
_DAMAGED = "it is damaged, or not a MATLAB file"


def load_variable(path: Path, name: str) -> Any:
    """The file's variable of this name, with structures as objects, or None."""
    try:
        return run_with_limits(partial(_read_variable, path, name), _RESOURCE_LIMITS)
    except ResourceLimitError as error:
        raise ModelError(f"{_DAMAGED}: {error}") from None


def _read_variable(path: Path, name: str) -> Any:
    from scipy.io import loadmat  # slow to import

    try:
        variables = loadmat(path, variable_names=[name], squeeze_me=True, struct_as_record=False)
    except NotImplementedError:
        raise ModelError("it is in MATLAB's format 7.3; save it again with -v7") from None
    except Exception as error:  # SciPy raises many types on damaged files
        raise ModelError(f"{_DAMAGED}: {error!s:.300}") from None
    return variables.get(name)
