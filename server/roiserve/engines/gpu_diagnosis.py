"""The reasons why a GPU cannot be used, each with its remedy."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

import torch

from roiserve_ops.serving import build

_MIN_CAPABILITY = 75


def host_has_gpu() -> bool:
    """Whether there is any sign of a GPU, usable or not."""
    return torch.cuda.is_available() or shutil.which("nvidia-smi") is not None


def diagnose_gpu(index: int) -> str | None:
    """Why `cuda:index` cannot be used, or None if it can."""
    if not torch.cuda.is_available():
        return _why_cuda_is_unavailable()
    count = torch.cuda.device_count()
    if index >= count:
        return f"PyTorch finds {count} CUDA devices. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    if not build.has_cuda():
        return build.NO_CUDA
    return _architecture_mismatch(index) or _kernels_newer_than_driver()


def _why_cuda_is_unavailable() -> str:
    if not shutil.which("nvidia-smi"):
        return (
            "found no NVIDIA driver. Install one, or in a container, ask for the GPU "
            "(docker run --gpus all)."
        )
    works, report = _nvidia_smi()
    if not works:
        return f"nvidia-smi fails with {report!r}. Check the driver, and reboot if it was updated."
    if torch.version.cuda is None:
        return (
            f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it. "
            f"In a clone, `make clean install` does that."
        )
    driver = _driver_cuda_version(report)
    if driver and driver < _pytorch_cuda_version():
        return (
            f"PyTorch was built for CUDA {torch.version.cuda}, and the driver runs only CUDA "
            f"{driver}. Update the driver, or install a PyTorch that was built for CUDA {driver}."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error)
    else:
        cause = "no device was found"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Schedulers set the variable on every job, so it is blamed only if CUDA itself works.
    if visible is not None and "No CUDA GPUs are available" in cause:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU. Unset it, or name a GPU in it."
    return f"PyTorch cannot start CUDA: {cause!r}. Check the driver."


def _architecture_mismatch(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    gpu = f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}"
    kernel_targets = build.cuda_architectures()
    pytorch_targets = [
        re.sub(r"sm_(\w+)", r"\1-real", name).removeprefix("compute_")
        for name in torch.cuda.get_arch_list()
    ]
    if _runs_on(capability, kernel_targets) and _runs_on(capability, pytorch_targets):
        return None
    if capability < _MIN_CAPABILITY:  # building again would not help
        return f"{gpu}, and roiserve needs {_MIN_CAPABILITY / 10} or later."
    if not _runs_on(capability, pytorch_targets):
        return (
            f"{gpu}, and PyTorch was compiled for {', '.join(torch.cuda.get_arch_list())}. "
            f"Install a build of PyTorch for this GPU."
        )
    return f"{gpu}, and the kernels were compiled for {', '.join(kernel_targets)}. {build.REBUILD}"


def _runs_on(capability: int, architectures: Sequence[str]) -> bool:
    """Whether a GPU runs code for any of these, which are in CMake's form: 75-real, or 90.

    Machine code ("real") also runs on the later GPUs of its major version, and PTX on all later.
    """
    for number, suffix in re.findall(r"(\d+)[a-z]?(-real)?", " ".join(architectures)):
        built_for, has_ptx = int(number), not suffix
        if built_for <= capability and (has_ptx or built_for // 10 == capability // 10):
            return True
    return False


def _kernels_newer_than_driver() -> str | None:
    """The kernels have a CUDA runtime of their own, so a working PyTorch proves only so much."""
    needed = build.cuda_version()
    if needed <= _pytorch_cuda_version():
        return None
    driver = _driver_cuda_version(_nvidia_smi()[1])
    if driver is None or needed <= driver:
        return None
    return (
        f"the kernels were built for CUDA {needed}, and the driver runs only CUDA {driver}. "
        f"Update the driver, or install again with nvcc {driver} on PATH."
    )


def _pytorch_cuda_version() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def _driver_cuda_version(report: str) -> int | None:
    """The major version in nvidia-smi's banner."""
    match = re.search(r"CUDA (?:UMD )?Version: *(\d+)", report)
    return int(match[1]) if match else None


def _nvidia_smi() -> tuple[bool, str]:
    """Whether nvidia-smi works, and what it says."""
    try:
        result = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return result.returncode == 0, (result.stdout + result.stderr).strip()
