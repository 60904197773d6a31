"""Measures the memory that ONNX Runtime takes to run a backbone's graph."""

import os
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from roiserve.core.errors import ModelError
from roiserve.system.resources import resident_bytes
from roiserve.system.subprocesses import child_command


def measure_run_bytes(graph: bytes, canvas: Sequence[int]) -> int:
    """What one image on this canvas adds to a fresh process that has loaded the graph."""
    # With a fixed threshold, the run cannot reuse pages that the loading has left in the heap.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 16)}
    command = child_command(__name__, *map(str, canvas))
    child = subprocess.run(command, input=graph, env=variables, capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip()[-300:]
        raise ModelError(f"measuring its memory ended with status {child.returncode}: {cause}")
    return int(child.stdout)


def _run_and_measure(height: int, width: int) -> int:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False  # as in the engine
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(sys.stdin.buffer.read(), options, providers)
    before = resident_bytes()
    session.run(None, {"pixels": np.ones((1, 3, height, width), np.float32)})
    return resident_bytes() - before  # its arena keeps every page that the run has touched


if __name__ == "__main__":
    print(_run_and_measure(*map(int, sys.argv[1:])))
