"""A wrapper for the install command that sets up nvcc for this host's GPUs.

    python ops/cuda_toolchain.py [--without-gpu ARCHITECTURES | --every-gpu] pip install .

CMake reads the choice from CUDACXX and CUDAARCHS. If no installed nvcc works, NVIDIA's wheels are
fetched into build/. If those fail too, the build is for the CPU only, and a warning says why.
On a host with no GPU, CUDA is compiled only if CUDAARCHS or one of the flags asks for it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MIN_CAPABILITY = 75
MIN_CUDA = 12
WHEEL_CUDA = 13  # the wheels of CUDA 12 have no nvcc
# PyTorch's own release comes first. The latest accepts a newer gcc and glibc.
WHEEL_VERSIONS = ("13.0.*", "13.*")
WHEEL_FOLDER = Path("build/nvcc").absolute()
WHEEL_TOOLKIT = WHEEL_FOLDER / "nvidia" / "cu13"
TEST_PROGRAM = "#include <functional>\n__global__ void kernel() {}\nint main() {}\n"
CPU_ONLY = {"CUDACXX": "false"}  # or CMake would take any nvcc on PATH


class ToolchainError(Exception):
    """A reason why the CUDA kernels cannot be built, in words for the user."""


class Target(NamedTuple):
    """What the kernels have to run on."""

    capabilities: list[int]
    """Of the GPUs, such as 86 for compute capability 8.6."""
    max_cuda: int
    """The newest major version of CUDA that the driver runs."""


ANY_HOST = Target([], WHEEL_CUDA)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-gpu", help="the architectures for a host that has no GPU")
    parser.add_argument("--every-gpu", action="store_true", help="build for any host, or fail")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    warnings: list[str] = []
    named = os.environ.pop("CUDAARCHS", "")  # CMake would take an empty one for a choice
    try:
        if named or arguments.every_gpu:  # the build may be for another host, so ours has no say
            variables = find_compiler(ANY_HOST, named)
        elif target := host_target(warnings):
            variables = find_compiler(target)
        elif arguments.without_gpu:
            variables = find_compiler(ANY_HOST, arguments.without_gpu)
        else:
            variables = CPU_ONLY
    except ToolchainError as error:
        if arguments.every_gpu:
            sys.exit(f"Cannot build the CUDA kernels. {error}")
        warnings.append(f"The CUDA kernels were left out. {error}")
        variables = CPU_ONLY
    if variables == CPU_ONLY:
        print("Compiling the kernels for the CPU.", flush=True)
    status = subprocess.call(arguments.command, env=os.environ | variables)
    for warning in warnings:  # last, so that pip's output does not bury them
        print(f"Warning: {warning}", file=sys.stderr)
    sys.exit(status)


def host_target(warnings: list[str]) -> Target | None:
    """This host's GPUs that are new enough, or None if it has no GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    try:
        max_cuda, gpus = driver_cuda_version(), list_gpus()
    except ToolchainError as error:
        warnings.append(f"Found no GPU, since nvidia-smi failed. Check the driver.\n{error}")
        return None
    if not gpus:
        return None
    warnings.extend(
        f"The {name} has compute capability {capability / 10}, "
        f"and roiserve needs {MIN_CAPABILITY / 10} or later."
        for name, capability in gpus.items()
        if capability < MIN_CAPABILITY
    )
    capabilities = [capability for capability in gpus.values() if capability >= MIN_CAPABILITY]
    if not capabilities:
        raise ToolchainError("No GPU here is new enough.")
    return Target(capabilities, max_cuda)


def driver_cuda_version() -> int:
    """The major version in nvidia-smi's banner. If it has none, the driver is taken to be new."""
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)", output_of("nvidia-smi", timeout=60))
    return int(found[1]) if found else WHEEL_CUDA


def list_gpus() -> dict[str, int]:
    """The compute capability of each kind of GPU, by its name."""
    table = output_of(
        "nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader", timeout=60
    )
    rows = re.findall(r"^(.+), (\d+)\.(\d)$", table, re.MULTILINE)
    return {name: int(major + minor) for name, major, minor in rows}


def find_compiler(target: Target, named: str = "") -> dict[str, str]:
    """The variables for the first nvcc that works.

    The architectures are the `named` ones, or the target's. With neither, CMake's own list stands.
    """
    failures = []
    try:
        for nvcc in compilers(target):
            try:
                check_version(nvcc, target)
                architectures = named or choose_architectures(nvcc, target)
                check_compiles(nvcc, architectures)
            except ToolchainError as error:
                failures.append(f"{nvcc}: {error}")
            else:
                cards = architectures or "every GPU"
                print(f"Compiling the CUDA kernels for {cards} with {nvcc}", flush=True)
                return {"CUDACXX": nvcc} | ({"CUDAARCHS": architectures} if architectures else {})
    except ToolchainError as error:  # from fetching
        failures.append(str(error))
    raise ToolchainError("\n- ".join(["Found no nvcc that works:", *dict.fromkeys(failures)]))


def compilers(target: Target) -> Iterator[str]:
    """Each nvcc to try. Nothing is fetched until those on the disk have failed."""
    cuda_home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    fetched = f"{WHEEL_TOOLKIT}/bin/nvcc"
    names = (os.environ.get("CUDACXX", "nvcc"), f"{cuda_home}/bin/nvcc", fetched)
    yield from filter(None, map(shutil.which, names))
    if target.max_cuda < WHEEL_CUDA:
        raise ToolchainError(
            f"NVIDIA's compiler wheels and PyTorch's default build need CUDA {WHEEL_CUDA}, and the "
            f"driver runs only CUDA {target.max_cuda}. Update the driver to 580 or later. A driver "
            f"for CUDA {MIN_CUDA} also works, with an nvcc and a PyTorch for CUDA {MIN_CUDA}."
        )
    for version in WHEEL_VERSIONS:
        fetch_wheels(version)
        yield fetched


def fetch_wheels(version: str) -> None:
    print(f"Fetching nvcc {version} into {WHEEL_FOLDER}", flush=True)
    shutil.rmtree(WHEEL_FOLDER, ignore_errors=True)
    wheels = f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={version}"
    try:
        output_of(sys.executable, "-m", "pip", "install", "--target", str(WHEEL_FOLDER), wheels)
    except ToolchainError as error:
        raise ToolchainError(
            f"pip could not fetch {wheels}. Check the network and the free disk space.\n{error}"
        ) from None
    (WHEEL_TOOLKIT / "lib64").symlink_to("lib")  # where nvcc looks for the runtime


def check_version(nvcc: str, target: Target) -> None:
    found = re.search(r"release (\d+)", output_of(nvcc, "--version"))
    version = int(found[1]) if found else 0
    if version < MIN_CUDA:
        raise ToolchainError(f"it is for CUDA {version}, and the kernels need {MIN_CUDA} or later.")
    if target.capabilities and version > target.max_cuda:
        raise ToolchainError(f"it is for CUDA {version}, which is too new for the driver.")


def choose_architectures(nvcc: str, target: Target) -> str:
    """For each GPU, the newest architecture that nvcc knows and the GPU runs, as in "75;90".

    CMake embeds PTX for a bare number, so a GPU that is newer than nvcc compiles that at its start.
    """
    known = [int(one) for one in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))]
    chosen = {max(one for one in known if one <= gpu) for gpu in target.capabilities}
    return ";".join(map(str, sorted(chosen)))


def check_compiles(nvcc: str, architectures: str) -> None:
    """Builds a tiny program. If that failed in CMake, CUDA would be dropped with no reason."""
    flags = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in re.findall(r"\d+", architectures)]
    if host_compiler := os.environ.get("CUDAHOSTCXX"):
        flags.append(f"-ccbin={host_compiler}")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "test.cu")
        source.write_text(TEST_PROGRAM)
        try:
            output_of(nvcc, "-std=c++17", *flags, str(source), "-o", f"{folder}/test")
        except ToolchainError as error:
            raise ToolchainError(
                f"it cannot compile a test program for {architectures or 'its default GPU'}. If it "
                f"refuses this gcc, install an older g++ and name it in CUDAHOSTCXX.\n{error}"
            ) from None


def output_of(*command: str, timeout: float | None = None) -> str:
    """What a command prints. If it fails, the error quotes its complaint."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"    {error}") from None
    if result.returncode:
        lines = (result.stdout + result.stderr).strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()] or lines
        raise ToolchainError("\n".join(f"    {line.strip()}" for line in errors[-3:]))
    return result.stdout


if __name__ == "__main__":
    main()
