"""What the server says about a GPU that it cannot use."""

import pytest
import torch

from roiserve.core.errors import ModelError
from roiserve.engines.hardware import choose_device
from roiserve_ops._native import kernels


class Host:
    """A T4 that works, until a test changes something."""

    def __init__(self, folder, monkeypatch):
        self.nvidia_smi, self.patch = folder / "nvidia-smi", monkeypatch
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Card")
        self.set_driver("Driver Version: 580.65  CUDA Version: 13.0")
        self.set_pytorch("13.0")
        self.set_kernels(13, "75")
        self.set_gpus((7, 5))

    def set_driver(self, report, status=0):
        self.nvidia_smi.write_text(f'#!/bin/sh\necho "{report}"; exit {status}')
        self.nvidia_smi.chmod(0o755)

    def set_pytorch(self, cuda, architectures="sm_75 sm_80 sm_90 sm_100"):
        self.patch.setattr(torch.version, "cuda", cuda)
        self.patch.setattr(torch.cuda, "get_arch_list", architectures.split)

    def set_kernels(self, cuda, architectures):
        self.patch.setattr(kernels, "HAS_CUDA", bool(cuda))
        self.patch.setattr(kernels, "CUDA_VERSION", cuda)
        self.patch.setattr(kernels, "CUDA_ARCHITECTURES", architectures)

    def set_gpus(self, *capabilities):
        self.patch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        self.patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        self.patch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)

    def break_cuda(self, error="No CUDA GPUs are available"):
        def init():
            raise RuntimeError(error)

        self.set_gpus()
        self.patch.setattr(torch.cuda, "init", init)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.fixture
def assert_refused(caplog):
    """`cpu` is silent, `auto` warns once and takes the CPU, and `cuda` is an error."""

    def check(*phrases):
        assert choose_device("cpu").type == "cpu"
        assert not caplog.records
        assert choose_device("auto").type == "cpu"
        (warning,) = caplog.records
        assert warning.levelname == "WARNING"
        with pytest.raises(ModelError) as error:
            choose_device("cuda")
        for phrase in phrases:
            assert phrase in warning.getMessage()
            assert phrase in str(error.value)

    return check


def test_a_host_with_no_gpu_takes_the_cpu_quietly(host, caplog):
    host.nvidia_smi.unlink()
    host.break_cuda()
    assert choose_device("auto").type == "cpu"
    assert not caplog.records
    with pytest.raises(ModelError, match="found no NVIDIA driver"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("architectures", "capability"),
    [("75", (7, 5)), ("80-real", (8, 9)), ("75-real 90", (10, 0)), ("75-virtual", (9, 0))],
)
def test_a_gpu_that_works_is_taken_quietly(host, caplog, architectures, capability):
    host.set_kernels(13, architectures)
    host.set_gpus(capability)
    host.nvidia_smi.unlink()  # some containers have none
    assert choose_device("auto") == choose_device("cuda") == torch.device("cuda", 0)
    assert not caplog.records


def test_kernels_without_cuda(host, assert_refused):
    host.set_kernels(0, "")
    assert_refused("kernels were built without CUDA", "make clean install")


def test_a_cpu_build_of_pytorch(host, assert_refused):
    host.set_pytorch(None)
    host.break_cuda()
    assert_refused("Install a CUDA build")


@pytest.mark.parametrize("label", ["CUDA Version", "CUDA UMD Version"])
def test_a_driver_too_old_for_pytorch(host, assert_refused, label):
    host.set_driver(f"{label}: 12.4")
    host.break_cuda()
    assert_refused("PyTorch was built for CUDA 13.0", "only CUDA 12", "Update the driver")


def test_a_driver_too_old_for_the_kernels(host, assert_refused):
    host.set_pytorch("12.8")
    assert choose_device("auto").type == "cuda"
    host.set_driver("CUDA Version: 12.8")
    assert_refused("kernels were built for CUDA 13", "nvcc 12")


def test_a_driver_that_fails(host, assert_refused):
    host.set_driver("Driver/library version mismatch", status=18)
    host.break_cuda()
    assert_refused("Driver/library version mismatch", "reboot")


@pytest.mark.parametrize("visible", ["", "-1", "7"])
def test_hidden_gpus(host, assert_refused, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    host.break_cuda()
    assert_refused(f"CUDA_VISIBLE_DEVICES='{visible}' hides every GPU")


def test_any_other_failure_is_quoted(host, assert_refused, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    host.break_cuda("Error 802: system not yet initialized")
    assert_refused("Error 802")


@pytest.mark.parametrize("architectures", ["90", "89-real", "75-real 90"])
def test_kernels_for_other_gpus(host, assert_refused, architectures):
    host.set_kernels(13, architectures)
    host.set_gpus((8, 6))
    assert_refused("capability 8.6", "kernels were compiled for", "make clean install")


def test_a_pytorch_for_other_gpus(host, assert_refused):
    host.set_gpus((12, 0))
    assert_refused("capability 12.0", "PyTorch was compiled for sm_75")
    host.set_pytorch("13.0", "sm_90 compute_90")
    assert choose_device("auto").type == "cuda"


def test_a_gpu_that_is_too_old(host, assert_refused):
    host.set_gpus((7, 0))
    assert_refused("capability 7.0", "needs 7.5 or later")


def test_auto_takes_the_first_gpu_that_works(host, caplog):
    host.set_gpus((6, 1), (7, 5))
    assert choose_device("auto") == torch.device("cuda", 1)
    assert "Not using cuda:0" in caplog.text


def test_a_gpu_that_is_not_there(host):
    with pytest.raises(ModelError, match="cannot use cuda:1: PyTorch finds 1 CUDA devices"):
        choose_device("cuda:1")


def test_a_name_that_is_no_device():
    with pytest.raises(ModelError, match="must be auto, cpu, cuda or cuda:N"):
        choose_device("gpu")
