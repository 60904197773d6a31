"""Runs the GPU tests, and records how many passed, which failed and which did not run.

Given a sanitizer's name, it runs a tiny case of each kernel, in this process.
"""

import os
import sys
from collections import Counter

import pytest

from benchmarks.gpu_check.results import FAILED, IS_REHEARSAL, NOT_RUN, PASSED, record

_TINY = [f"tests/ops/test_{name}.py" for name in ("tiny_cases", "serving_kernels", "resizing")]
_MAX_FAILURES_TO_NAME = 10


class _Recorder:
    """A pytest plugin."""

    def __init__(self, suite: str) -> None:
        self._suite = suite
        self._counts = Counter[tuple[str, str]]()
        self._failures = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self._failures += 1
            self._counts[FAILED, ""] += 1
            if self._failures <= _MAX_FAILURES_TO_NAME:
                print(report.longreprtext)  # now, in case this step is cut off
                record("Failed tests", suite=self._suite, test=report.nodeid)
        elif isinstance(report.longrepr, tuple):
            *_, reason = report.longrepr
            self._counts[NOT_RUN, reason.removeprefix("Skipped: ")] += 1
        elif report.when == "call":
            self._counts[PASSED, ""] += 1

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self) -> None:
        for (status, reason), count in self._counts.items():
            record("Tests", suite=self._suite, status=status, count=count, reason=reason)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "2"
    if sanitizer := "".join(sys.argv[1:]):
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # gives each tensor bounds of its own
        selection = ["-m", "gpu", *_TINY]
    elif IS_REHEARSAL:
        selection = ["--numprocesses=1", *_TINY, "tests/server/engines/pytorch/test_cuda.py"]
    else:
        selection = ["--numprocesses=auto", "--maxprocesses=8", "-m", "gpu"]
        selection += ["tests/ops", "tests/server"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    sys.exit(pytest.main([*options, *selection], [_Recorder(sanitizer or "tests")]))


if __name__ == "__main__":
    main()
