"""Stubs for the hundreds of NVIDIA's functions that are imported, and that `csrc` leaves out."""

import re
import subprocess
from pathlib import Path

_IMPORT = re.compile(r" U ((?:__cuda|cuda[A-Z]|cu[A-Z]|cublas|cudnn|curand[A-Z]|nvjpeg)\w+)")
# Those that are looked up at run time appear only as strings.
_LOOKED_UP = re.compile(rb"\0((?:nvml|cudnn|cuLogs)[A-Z]\w+)(?=\0)")

# For these, success would be a lie that shows much later, if at all.
_UNSUPPORTED = re.compile(
    r"cuda(Malloc|Ipc|GraphAdd)\w+|cudaStream(BeginCaptureToGraph|AddCallback)"
    r"|cudnnConvolution\w+|nvjpegEncodeImage"
)
# These launch a kernel on their handle's stream.
_CUBLAS_KERNEL = re.compile(r"cublas(?!Set|Create|Destroy)[SDCZ]\w+")
_CUDNN_KERNEL = re.compile(r"cudnn(?!Get|Find)\w+(Forward|Backward)\w*|cudnn(Add|Reduce)Tensor")
_PREAMBLE = """\
int mock_cuda_unsupported(const char*);
int mock_cuda_cublas_kernel(void*);
int mock_cuda_cudnn_kernel(void*);
"""


def imported_by(binaries: list[Path]) -> set[str]:
    """The functions that shared libraries import, or that archives and objects call."""
    shared = [path for path in binaries if path.suffix == ".so"]
    static = [path for path in binaries if path.suffix != ".so"]
    symbols = _output("nm --undefined-only --no-sort --dynamic", shared)
    symbols += _output("nm --undefined-only --no-sort", static)
    return set(_IMPORT.findall(symbols))


def looked_up_by(libraries: list[Path]) -> set[str]:
    return {name.decode() for path in libraries for name in _LOOKED_UP.findall(path.read_bytes())}


def needed_libraries(libraries: list[Path]) -> set[str]:
    return set(
        re.findall(r"Shared library: \[(libcu.+)\]", _output("readelf --dynamic", libraries))
    )


def stubs_in_c(names: set[str]) -> str:
    """The stubs are weak, so that a function in `csrc` takes the place of its stub."""
    return _PREAMBLE + "".join(
        f"__attribute__((weak)) int {name}(void* handle) {{ return {_result_of(name)}; }}\n"
        for name in sorted(names)
    )


def _result_of(name: str) -> str:
    if _UNSUPPORTED.fullmatch(name):
        return f'mock_cuda_unsupported("{name}")'
    if _CUBLAS_KERNEL.fullmatch(name):
        return "mock_cuda_cublas_kernel(handle)"
    if _CUDNN_KERNEL.fullmatch(name):
        return "mock_cuda_cudnn_kernel(handle)"
    return "0"  # success, in each of the libraries


def _output(command: str, files: list[Path]) -> str:
    return subprocess.check_output([*command.split(), *files], text=True) if files else ""
