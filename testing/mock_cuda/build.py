"""Builds the mock against what is installed, and links our libraries to it. No network is used."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from testing.mock_cuda import imports

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDER = ROOT / "build" / "mock-cuda" / sys.implementation.cache_tag
LIBRARY = "libcuda.so.1"
CUDNN_LIBRARY = "libcudnn.so.9"
KERNELS = "_kernels.so"
ORT_LIBRARY = "libroiserve_ort.so"


class MockUnavailableError(RuntimeError):
    """This installation lacks something that the mock needs."""


@dataclass(frozen=True)
class _Inputs:
    headers: list[Path]
    """Folders to search."""
    clients: list[Path]
    """The libraries of PyTorch and torchvision that call NVIDIA's."""
    providers: list[Path]
    """ONNX Runtime's CUDA provider, if it is installed."""
    objects: dict[str, list[Path]]
    """What each of our own libraries is linked from."""

    @property
    def binaries(self) -> list[Path]:
        ours = {path for paths in self.objects.values() for path in paths}
        return [*self.clients, *self.providers, *sorted(ours)]


def build() -> Path:
    """Returns the folder of the mock, which is built first if it is missing or stale."""
    inputs = _find_inputs()
    fingerprint, stamp = _fingerprint(inputs), FOLDER / "fingerprint"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != fingerprint:
            stamp.unlink(missing_ok=True)
            with TemporaryDirectory(dir=FOLDER) as scratch:
                _build_in(Path(scratch), inputs)
                for path in Path(scratch).glob("*.so*"):  # a running process keeps the old files
                    path.replace(FOLDER / path.name)
            stamp.write_text(fingerprint)
    return FOLDER


def _find_inputs() -> _Inputs:
    torch = _package("torch")
    if not (torch / "lib" / "libtorch_cuda.so").exists():
        raise MockUnavailableError("the mock of CUDA needs a CUDA build of PyTorch")
    cmake = _cmake_folder()
    toolkit = _toolkit_headers(cmake)
    # PyTorch's own wheels come first, so that the mock has the versions that PyTorch expects.
    headers = [*sorted(torch.parent.glob("nvidia/*/include")), *toolkit]
    if not any((folder / "cudnn.h").exists() for folder in (*headers, Path("/usr/include"))):
        raise MockUnavailableError("the mock of CUDA needs the headers in PyTorch's NVIDIA wheels")
    kernels = cmake / "libkernels.a"
    nanobind = sorted(cmake.glob("libnanobind*.a"))
    return _Inputs(
        headers=[*headers, *(folder / "cccl" for folder in toolkit)],
        clients=sorted([*torch.glob("lib/lib*.so"), *_package("torchvision").glob("*.so")]),
        providers=list(_package("onnxruntime").glob("capi/libonnxruntime_providers_cuda.so")),
        objects={
            KERNELS: [*_objects(cmake, "_kernels"), *nanobind, kernels],
            ORT_LIBRARY: [*_objects(cmake, "roiserve_ort"), kernels],
        },
    )


def _package(name: str) -> Path:
    """Found without the import, which is slow."""
    spec = find_spec(name)
    if spec is None:
        raise MockUnavailableError(f"the mock of CUDA needs {name}")
    return Path(spec.origin).parent


def _cmake_folder() -> Path:
    """Where `make install-all` or `make gpu-check` last built the kernels for this Python."""
    module = f"_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
    built = [*ROOT.glob(f"build/cp*/{module}"), *ROOT.glob(f"build/gpu-check/*/{module}")]
    newest = max(built, key=lambda path: path.stat().st_mtime, default=None)
    if newest is None or not any(newest.parent.glob("CMakeFiles/kernels.dir/**/*.cu.o")):
        raise MockUnavailableError("the mock of CUDA needs kernels that were built with nvcc")
    return newest.parent


def _toolkit_headers(cmake: Path) -> list[Path]:
    """CMake recorded them, wherever nvcc came from."""
    records = "".join(path.read_text() for path in cmake.glob("*/*/CMakeCUDACompiler.cmake"))
    lists = re.findall(r'CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES "(.+)"', records)
    return [Path(folder) for folders in lists for folder in folders.split(";")]


def _objects(cmake: Path, target: str) -> list[Path]:
    """Leaves out those that remain from sources since deleted."""
    folder = cmake / "CMakeFiles" / f"{target}.dir"
    return [
        path
        for path in sorted(folder.rglob("*.o"))
        if (ROOT / "ops" / path.relative_to(folder).with_suffix("")).exists()
    ]


def _fingerprint(inputs: _Inputs) -> str:
    recipe = [HERE / "build.py", HERE / "imports.py", *sorted(HERE.glob("csrc/*"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in recipe))
    files = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs.binaries]
    digest.update(repr((inputs.headers, files)).encode())
    return digest.hexdigest()


def _build_in(folder: Path, inputs: _Inputs) -> None:
    allocator = [path for path in inputs.clients if path.name == "libc10_cuda.so"]
    names = imports.imported_by(inputs.binaries)
    names |= imports.looked_up_by([*allocator, *inputs.providers])
    (folder / "stubs.c").write_text(imports.stubs_in_c(names))
    # As one unit, the headers are read only once.
    sources = sorted(HERE.glob("csrc/*.cpp"))
    (folder / "mock.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    # The provider does not know where PyTorch's wheels are, so the mock goes by each name that it
    # needs. The loader asks each of those for a symbol version of the same name.
    aliases = {CUDNN_LIBRARY, *imports.needed_libraries(inputs.providers)}
    (folder / "versions").write_text("".join(f"{name} {{}};\n" for name in sorted(aliases)))

    includes = [f"-isystem{path}" for path in inputs.headers]
    _compile(folder, "-c", "-x", "c", "stubs.c")
    _compile(folder, "-c", "-std=c++20", "-Wall", "-Wextra", *includes, "mock.cpp")
    linking = [f"-Wl,-soname,{LIBRARY}", "-Wl,--version-script=versions", "-ldl"]
    _compile(folder, "-shared", "mock.o", "stubs.o", *linking, "-o", LIBRARY)
    for name in {*aliases, "libnvidia-ml.so.1"} - {LIBRARY}:
        (folder / name).symlink_to(LIBRARY)
    # As installed, ours have the CUDA runtime inside them, where the mock cannot take its place.
    for name, objects in inputs.objects.items():
        linking = ["-Wl,-z,nodelete,--exclude-libs,ALL,-s", "-ldl"]
        _compile(folder, "-shared", *objects, LIBRARY, *linking, "-o", name)


def _compile(folder: Path, *arguments: str | Path) -> None:
    if not shutil.which("c++"):
        raise MockUnavailableError("the mock of CUDA needs a C++ compiler")
    variables = os.environ | {"LD_PRELOAD": ""}  # ASan would only slow the compiler down
    subprocess.run(["c++", "-fPIC", *arguments], cwd=folder, env=variables, check=True)
