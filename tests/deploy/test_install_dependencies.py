"""The choice of PyTorch's build, with the real pip on folders of empty wheels."""

import os
import subprocess
import venv
import zipfile
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "install_dependencies.py"
PYPROJECT = """
[project]
name = "roiserve"
dependencies = ["torch>=2", "torchvision>=1"]
optional-dependencies = { test = ["roiserve[video]"], video = ["av"], odd = ["roiserve[video]; 1"] }
"""
CPU = {"torch": "2+cpu", "torchvision": "1+cpu", "sympy": "1"}
CUDA = {"torch": "2", "torchvision": "1", "sympy": "1", "cudnn": "9"}

pytestmark = pytest.mark.slow


class Machine:
    """An empty environment, whose pip has the folder `pypi` for its index."""

    def __init__(self, root):
        self.root = root
        venv.create(root / "venv", symlinks=True)
        (self.site,) = root.glob("venv/lib/*/site-packages")
        (self.site / "pip").symlink_to(Path(find_spec("pip").origin).parent)
        (root / "pyproject.toml").write_text(PYPROJECT)
        self.publish("pypi", "torch", "2", "sympy", "cudnn")
        self.publish("pypi", "torchvision", "1", "torch==2")
        for name, version in ("sympy", "1"), ("cudnn", "9"), ("av", "18"):
            self.publish("pypi", name, version)
        self.publish("cpu", "torch", "2+cpu", "sympy")

    def publish(self, index, name, version, *needs):
        folder = self.root / index / name
        folder.mkdir(parents=True, exist_ok=True)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {
            "METADATA": metadata + "".join(f"Requires-Dist: {one}\n" for one in needs),
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for file, text in files.items():
                wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
        links = [f'<a href="{path.name}"></a>' for path in folder.glob("*.whl")]
        (folder / "index.html").write_text("".join(links))

    def url(self, index):
        return (self.root / index).as_uri()

    def install(self, *arguments, **variables):
        return subprocess.run(
            [self.root / "venv/bin/python", SCRIPT, *arguments],
            cwd=self.root,
            env={"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": self.url("pypi")} | variables,
            capture_output=True,
            text=True,
        )

    @property
    def installed(self):
        return {one.name: one.version for one in distributions(path=[str(self.site)])}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_cpu_build_stays_until_cuda_is_asked_for(machine):
    machine.publish("cpu", "torchvision", "1+cpu", "torch==2")
    machine.install("--cpu-index", machine.url("cpu")).check_returncode()
    assert machine.installed == CPU

    machine.install("--cpu-index", machine.url("gone"), "test").check_returncode()
    assert machine.installed == CPU | {"av": "18"}

    machine.install().check_returncode()
    assert machine.installed == CUDA | {"av": "18"}


def test_an_index_that_cannot_be_reached_gives_the_cuda_build(machine):
    result = machine.install("--cpu-index", machine.url("gone"))
    assert (result.returncode, machine.installed) == (0, CUDA)
    assert f"Could not get PyTorch's CPU build from {machine.url('gone')}" in result.stdout


def test_the_two_builds_are_never_mixed(machine):
    machine.install("--cpu-index", machine.url("cpu"), PIP_EXTRA_INDEX_URL=machine.url("pypi"))
    assert machine.installed == CUDA


def test_pypi_is_never_asked_for_roiserve_itself(machine):
    result = machine.install("odd")
    assert (result.returncode, machine.installed) == (1, {})
    assert "The extra odd cannot put a condition" in result.stderr
