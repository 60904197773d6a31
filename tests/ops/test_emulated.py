"""Runs the kernel tests again under ASan and UBSan, with the CUDA kernels on an emulated grid."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testing.emulator import build as emulator

HERE = Path(__file__).parent
ASAN_OPTIONS = "detect_leaks=0:quarantine_size_mb=32"  # a larger one has PyTorch touch fresh pages
KERNEL_TESTS = (
    *("pooling", "odd_boxes", "selection", "grids", "parts", "shared_cases", "onnx_nodes"),
    *("resizing", "serving_kernels", "tiny_cases", "budgets"),
    *("deform_conv", "deform_pooling", "soft_selection"),
)


def run(*command, **variables):
    environment = os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def succeed(*command, **variables):
    result = run(*command, **variables)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout.strip()


@pytest.fixture(scope="module")
def build():
    return emulator.build()


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("1", "wrong answer"),
        ("2", "barrier that others never reach"),
        ("3", "out of bounds|global-buffer-overflow"),
        ("4", "heap-buffer-overflow"),
    ],
)
def test_the_emulator_finds_planted_faults(build, fault, report):
    succeed(build / "self_test", "0")
    result = run(build / "self_test", fault)
    assert result.returncode != 0
    assert re.search(report, result.stderr)


@pytest.mark.slow
def test_kernels_pass_their_tests_under_sanitizers(build):
    runtimes = [
        succeed("c++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
    ]
    output = succeed(
        *(sys.executable, "-m", "pytest", "-v", "--capture=sys", "-p", "no:cacheprovider"),
        *(HERE / f"test_{name}.py" for name in KERNEL_TESTS),
        LD_PRELOAD=" ".join(runtimes),
        SANITIZED_KERNELS=str(next(build.glob("_kernels*.so"))),
    )
    assert re.search(r"\[emulated.*PASSED", output)
    assert re.search(r"\[baseline.*PASSED", output)
