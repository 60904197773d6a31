"""Loads a MATLAB file in a child process, since a damaged one can crash SciPy's reader."""

import math
import pickle
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from roiserve.core.errors import ModelError
from roiserve.system.children import child_command

_MAX_MEMORY_BYTES, _MAX_CPU_SECONDS = 256 << 20, 3  # for the reading alone
_DAMAGED = "it is damaged, or not a MATLAB file"


def load_variable(path: Path, name: str) -> Any:
    """The file's variable of this name, with structures as objects, or None."""
    child = subprocess.run(child_command(__name__, str(path), name), capture_output=True)
    if child.returncode < 0:
        raise ModelError(
            f"{_DAMAGED}: its reader ended with {signal.Signals(-child.returncode).name}"
        )
    if child.returncode:
        raise ModelError(child.stderr.decode(errors="replace").strip().splitlines()[-1][:300])
    return pickle.loads(child.stdout)  # our own child wrote this


def _write_variable(path: str, name: str) -> None:
    from scipy.io import loadmat

    _limit_resources()
    try:
        variables = loadmat(path, variable_names=[name], squeeze_me=True, struct_as_record=False)
        sys.stdout.buffer.write(pickle.dumps(variables.get(name)))
    except NotImplementedError:
        sys.exit("it is in MATLAB's format 7.3; save it again with -v7")
    except MemoryError:
        sys.exit(f"{_DAMAGED}: it asks for more than {_MAX_MEMORY_BYTES >> 20} MiB")
    except Exception as error:  # SciPy raises many types on damaged files
        sys.exit(f"{_DAMAGED}: {error}")


def _limit_resources() -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits = {
        resource.RLIMIT_AS: pages * resource.getpagesize() + _MAX_MEMORY_BYTES,
        resource.RLIMIT_CPU: math.ceil(time.process_time()) + _MAX_CPU_SECONDS,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    _write_variable(*sys.argv[1:])
