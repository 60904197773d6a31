"""Watches the GPU and a server's threads under load, to tell what held the throughput back."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean

from benchmarks.gpu_check.results import IS_REHEARSAL

_SATURATED = 0.9
_SAMPLE_GPU = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]


class LoadMonitor:
    """Starts when it is made."""

    def __init__(self, pid: int) -> None:
        self._pid, self._started = pid, time.monotonic()
        self._threads, self._idle = _thread_seconds(pid), _idle_seconds()
        command = [*_SAMPLE_GPU, "--id=0", "--loop-ms=200"]
        self._sampler = None if IS_REHEARSAL else subprocess.Popen(command, stdout=subprocess.PIPE)

    def stop(self) -> dict[str, float]:
        """The share of the time for which each resource was busy."""
        elapsed = time.monotonic() - self._started
        threads = {
            thread: (seconds - self._threads.get(thread, 0)) / elapsed
            for thread, seconds in _thread_seconds(self._pid).items()
        }
        idle_cores = (_idle_seconds() - self._idle) / elapsed
        shares = {}
        if self._sampler:
            self._sampler.terminate()
            percentages = [
                int(word) for word in self._sampler.communicate()[0].split() if word.isdigit()
            ]
            shares["gpu"] = mean(percentages or [float("nan")]) / 100
        shares["all_cores"] = 1 - idle_cores / (os.cpu_count() or 1)
        shares["event_loop"] = threads.pop(self._pid)
        shares["busiest_other_thread"] = max(threads.values())
        return shares


def bottlenecks(shares: dict[str, float]) -> str:
    names = [name.replace("_", " ") for name, share in shares.items() if share >= _SATURATED]
    return ", ".join(names) or "none of these"


def _thread_seconds(pid: int) -> dict[int, float]:
    seconds = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # it has ended
            user, system = (task / "stat").read_text().rpartition(")")[2].split()[11:13]
            seconds[int(task.name)] = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return seconds


def _idle_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[4]) / os.sysconf("SC_CLK_TCK")
