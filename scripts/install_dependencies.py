"""Installs roiserve's dependencies into this Python, with PyTorch's CPU or CUDA build.

    python scripts/install_dependencies.py [--cpu-index URL] [EXTRA ...]

It leaves roiserve itself out, so that its kernels can compile in the meantime.

PyPI has only the CUDA build of PyTorch, which brings 4 GB of libraries. With `--cpu-index`, the CPU
build is taken from there, unless a CUDA build is installed already. If that fails, PyPI's is used.
Without the flag, PyPI's build replaces a CPU build.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

# torchvision's CUDA build fails beside torch's CPU build, so the two are always chosen together.
PYTORCH = ("torch", "torchvision")
CPU_SUFFIX = "+cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--cpu-index", metavar="URL")
    arguments = parser.parse_args()
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *extra_requirements(project, arguments.extras)]
    installed = {name: one.version for name in PYTORCH for one in distributions(name=name)}
    cpu_builds = {name: version for name, version in installed.items() if CPU_SUFFIX in version}

    print("Installing the dependencies.", flush=True)
    if arguments.cpu_index and installed == cpu_builds:
        pins = [f"{name}=={version}" for name, version in cpu_builds.items()]
        if len(pins) == len(PYTORCH) and pip("install", *pins, *requirements):
            return
        if install_with_cpu_build(requirements, arguments.cpu_index):
            return
        print(
            f"Could not get PyTorch's CPU build from {arguments.cpu_index}, so installing the "
            f"CUDA build. It also runs on a CPU, but takes 4.5 GB more. "
            f"TORCH_INDEX names another index.",
            flush=True,
        )
    # Asked in this way, pip removes a CPU build only once it has fetched the other.
    other_builds = [f"{name}!={version}" for name, version in cpu_builds.items()]
    if not pip("install", *other_builds, *requirements):
        sys.exit("Could not install the dependencies.")


def extra_requirements(project: dict[str, Any], extras: Iterable[str]) -> Iterator[str]:
    """What the extras need. One that names the project's other extras gives theirs instead."""
    for extra in extras:
        for requirement in project["optional-dependencies"][extra]:
            if name_of(requirement) != project["name"]:
                yield requirement
            elif others := re.fullmatch(r"[\w-]+\[(.+)\]", requirement):
                yield from extra_requirements(project, re.findall(r"[\w-]+", others[1]))
            else:  # pip would look for the project on PyPI
                sys.exit(f"The extra {extra} cannot put a condition on {requirement!r}.")


def install_with_cpu_build(requirements: list[str], index: str) -> bool:
    """Takes PyTorch alone from `index`, and the rest from pip's own. Says whether that worked."""
    pytorch = [one for one in requirements if name_of(one) in PYTORCH]
    source = ("--index-url", index, "--timeout", "15", "--retries", "1", "--only-binary", ":all:")
    with tempfile.TemporaryDirectory() as folder:
        # With no cache, no second copy of each package stays on the disk.
        if not pip("download", "--no-cache-dir", *source, "--no-deps", "--dest", folder, *pytorch):
            return False
        wheels = sorted(Path(folder).glob("*.whl"))
        # pip also looks in any other index that it is set up with, and may find a CUDA build there.
        if not all(CPU_SUFFIX in wheel.name for wheel in wheels):
            return False
        # Few of the modules are ever imported, so Python compiles them, if it may keep the result.
        bytecode = "--compile" if sys.dont_write_bytecode else "--no-compile"
        return pip("install", "--no-cache-dir", bytecode, *wheels, *requirements)


def pip(*arguments: str | Path) -> bool:
    quiet = ("--quiet", "--disable-pip-version-check")
    return subprocess.call([sys.executable, "-m", "pip", *quiet, *arguments]) == 0


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


if __name__ == "__main__":
    main()
