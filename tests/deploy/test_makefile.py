"""What each of the Makefile's installs asks for, of an environment that only takes notes."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = """#!/bin/sh
[ "$1" = -c ] || echo "$@" >>calls
[ "$1" != "$FAILING" ]
"""
DEPENDENCIES, KERNELS = "scripts/install_dependencies.py", "ops/cuda_toolchain.py"


class Clone:
    def __init__(self, root):
        self.root = root
        shutil.copy(ROOT / "Makefile", root)
        for name in ("pyproject.toml", "ops/CMakeLists.txt", "ops/kernels.cmake", KERNELS):
            self.write(name)
        self.write(".venv/bin/pip")
        self.write(".venv/bin/python", PYTHON)
        self.write("bin/nvidia-smi", "#!/bin/sh\necho No devices were found; exit 6")

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def make(self, *arguments):
        """The arguments that each script was run with."""
        self.write("calls")
        result = subprocess.run(
            ["make", "TORCH_INDEX=index", *arguments],
            cwd=self.root,
            env={"PATH": f"{self.root}/bin:{os.environ['PATH']}"},
            capture_output=True,
        )
        assert bool(result.returncode) == any("FAILING" in one for one in arguments), result.stderr
        calls = [line.partition(" ") for line in (self.root / "calls").read_text().splitlines()]
        return {script: rest.partition(".venv/bin/pip")[0].strip() for script, _, rest in calls}


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_each_install_adds_only_what_is_missing(clone):
    assert clone.make("install") == {DEPENDENCIES: "--cpu-index index otel pdf video", KERNELS: ""}
    assert clone.make("install") == {}
    assert clone.make("install-tests") == {DEPENDENCIES: "--cpu-index index test"}
    assert clone.make("install-all") == {DEPENDENCIES: "test", KERNELS: "--without-gpu 75-real;90"}
    assert clone.make("install") == {}


def test_a_rebuild_keeps_the_tests_cuda_kernels(clone):
    clone.make("install-all")
    os.utime(clone.root / ".venv/.kernels-mock", (1, 1))
    assert clone.make("install") == {KERNELS: "--without-gpu 75-real;90"}


def test_a_failed_install_for_the_tests_does_not_stop_serving(clone):
    clone.make("install")
    clone.make("install-all", f"FAILING={DEPENDENCIES}")
    assert DEPENDENCIES not in clone.make("install")
    assert set(clone.make("install-all")) == {DEPENDENCIES, KERNELS}


def test_a_new_gpu_or_named_cards_get_the_cuda_build(clone):
    expected = {DEPENDENCIES: "otel pdf video", KERNELS: ""}
    clone.make("install")
    assert clone.make("clean", "install", "CUDAARCHS=90") == expected
    clone.write("bin/nvidia-smi", "#!/bin/sh\necho GPU 0: NVIDIA L4")
    assert clone.make("clean", "install") == expected


def test_the_gpu_check_adds_cuda_only_for_the_mock(clone):
    clone.make("install")
    assert KERNELS not in clone.make("gpu-check")
    assert clone.make("gpu-check", "DEVICE=mock")[KERNELS] == "--without-gpu 75-real;90"


def test_the_gpu_check_installs_nothing_without_an_environment(clone):
    clone.write("bin/python3", PYTHON)
    shutil.rmtree(clone.root / ".venv")
    assert clone.make("gpu-check") == {"-m": "benchmarks.gpu_check"}
