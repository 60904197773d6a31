"""The cores and memory that this process may use, which in a container are not the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def cores(root: Path = _ROOT) -> int:
    """The number of cores that this process may use.

    A fraction of a core is rounded down, since one throttled thread holds up all the others.
    """
    quotas = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    quotas.append(max(1, quota // period))
    return min(quotas)


def cpu_model() -> list[str]:
    """The lines that name this CPU and its instruction sets, on x86 or on Arm."""
    lines = (_ROOT / "proc/cpuinfo").read_text().splitlines()
    return sorted(
        {line for line in lines if line.startswith(("model", "flags", "Features", "CPU p"))}
    )


def memory_bytes(root: Path = _ROOT) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
    return min(limits)


def available_memory_bytes(root: Path = _ROOT) -> int:
    """What this process could still take, within its container's limit and the host's memory."""
    free_on_host = _kibibytes(root / "proc/meminfo", "MemAvailable") << 10
    return max(0, min(free_on_host, memory_bytes(root) - resident_bytes(root)))


def resident_bytes(root: Path = _ROOT) -> int:
    return _kibibytes(root / "proc/self/status", "VmRSS") << 10


def _kibibytes(file: Path, field: str) -> int:
    return int(file.read_text().partition(f"{field}:")[2].split()[0])


def memory_budget(share: float, max_bytes: int) -> int:
    return min(max_bytes, math.floor(share * memory_bytes()))


def limit_threads() -> None:
    """Sizes OpenMP's pool to the container. Call it before importing NumPy or PyTorch.

    PyTorch, NNPACK and ONNX Runtime each have a pool of threads. By default an idle OpenMP thread
    spins for milliseconds, on a core that the next pool needs. So this also shortens the spin, to
    about what it takes to get from one layer to the next.
    """
    if cores() < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "50000")


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and those above it, in either version of the interface."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controllers and controller)
                own = PurePosixPath(path.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))
