"""The cores and memory that this process may use, which in a container are not the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def cores(root: Path = _ROOT) -> int:
    """A share of a core is rounded down, since a throttled thread holds up all the others."""
    quotas = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    quotas.append(max(1, quota // period))
    return min(quotas)


def memory_bytes(root: Path = _ROOT) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
    return min(limits)


def share_of_memory(share: float, most: int) -> int:
    return min(most, math.floor(share * memory_bytes()))


def limit_threads() -> None:
    """Call this before importing NumPy or PyTorch, which would count the host's cores."""
    if cores() < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default an idle thread spins for milliseconds, on a core that another pool needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "50000")


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and those above it, in either version of the interface."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controllers and controller)
                own = PurePosixPath(path.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))
