"""Builds the kernels under ASan and UBSan, with the .cu files compiled against the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import nanobind

from testing.environment import ROOT

FOLDER = ROOT / "build" / "emulator"


def build() -> Path:
    """Returns the folder of the build, which is brought up to date first."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for CMake and Ninja
    found = (f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}")
    configure = ("-GNinja", "-S", Path(__file__).parent, "-B", FOLDER, *found)
    for arguments in (configure, ("--build", FOLDER)):
        subprocess.run(["cmake", *arguments], env=os.environ | {"PATH": path}, check=True)
    return FOLDER


if __name__ == "__main__":
    build()
