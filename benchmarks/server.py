"""The real server, in a process of its own, for a benchmark to load and watch."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Self
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

_WHOLE_PROCESS = 2  # the low bits of Linux's id for a process's CPU clock


class Server:
    def __init__(
        self,
        *arguments: object,
        port: int = 0,
        module: str = "roiserve",
        log: IO[str] | None = None,
        http_port: int | None = None,
        checkout: Path | None = None,
    ) -> None:
        """Returns once it is ready. `checkout` is another version's, with its own .venv."""
        python = checkout.absolute() / ".venv/bin/python" if checkout else sys.executable
        command = [python, "-m", module, "serve", f"--port={port}", "--metrics-port=0", *arguments]
        if http_port is not None:
            command.append(f"--http-port={http_port}")
        self.process = subprocess.Popen(
            list(map(str, command)), cwd=checkout, stdout=subprocess.PIPE, stderr=log, text=True
        )
        assert self.process.stdout
        ready = re.match(r"Ready on (\S+), with metrics at (\S+)", self.process.stdout.readline())
        if not ready:
            raise SystemExit("the server did not start")
        self.address, self._metrics_url = ready.groups()
        self.http_url = "" if http_port is None else self.process.stdout.readline().split()[-1]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the matching series."""
        with build_opener(ProxyHandler({})).open(self._metrics_url) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (
            sample for family in families for sample in family.samples if sample.name == name
        )
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def megabytes(self, field: str = "VmRSS") -> int:
        """Resident now. VmHWM is the most since `forget_peak`."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6)

    def children(self) -> list[int]:
        listings = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(child) for listing in listings for child in listing.read_text().split()]

    def cpu_seconds(self) -> list[float]:
        """Of the first process, and then of each front end."""
        clocks = (~pid << 3 | _WHOLE_PROCESS for pid in (self.process.pid, *self.children()))
        return list(map(time.clock_gettime, clocks))

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
