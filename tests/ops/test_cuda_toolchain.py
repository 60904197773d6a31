"""The choice of nvcc and of architectures, on hosts where nvidia-smi, nvcc and pip are fakes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "ops" / "cuda_toolchain.py"
SHOW_VARIABLES = """
import json, os
print(json.dumps({name: os.environ.get(name) for name in ("CUDACXX", "CUDAARCHS")}))
"""
FAKE_PIP = """
import pathlib, shutil, sys
*_, target, requirement = sys.argv
wheel = pathlib.Path("index", requirement.partition("==")[2])
if not wheel.exists():
    sys.exit("ERROR: No matching distribution found")
shutil.copytree(wheel, target)
"""
KNOWN = {11: "70 75 80 86", 12: "70 75 80 86 89 90", 13: "75 80 86 89 90 100 120"}
T4, L4, H100, V100 = "Tesla T4, 7.5", "NVIDIA L4, 8.9", "NVIDIA H100, 9.0", "Tesla V100, 7.0"
CPU_ONLY = {"CUDACXX": "false", "CUDAARCHS": None}


class Host:
    """A folder whose `bin` is the whole PATH."""

    def __init__(self, root):
        self.root = root
        self.fetched = str(root / "build/nvcc/nvidia/cu13/bin/nvcc")
        self.write("pip/__init__.py", "")
        self.write("pip/__main__.py", FAKE_PIP)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return str(path)

    def add_driver(self, *gpus, banner="Driver Version: 580.65  CUDA Version: 13.0"):
        table = "\n".join(gpus)
        self.write("bin/nvidia-smi", f'#!/bin/sh\n[ $1 ] && echo "{table}" || echo "{banner}"')

    def add_nvcc(self, version, name="bin/nvcc", refuses_gcc=False):
        refusal = 'echo "#error -- unsupported GNU version!" >&2; exit 1' if refuses_gcc else ""
        script = f"""#!/bin/sh
            case "$*" in
                --version) echo "Cuda compilation tools, release {version}.0";;
                --list-gpu-code) printf "sm_%s\\n" {KNOWN[version]};;
                *-ccbin=older-g++*) ;;
                *) {refusal};;
            esac"""
        return self.write(name, script)

    def add_wheels(self, version="13.0.*", refuses_gcc=False):
        self.add_nvcc(13, f"index/{version}/nvidia/cu13/bin/nvcc", refuses_gcc)

    def run(self, code, *flags, **variables):
        folders = {"PATH": "bin", "CUDA_HOME": "cuda", "PYTHONPATH": ""}
        return subprocess.run(
            [sys.executable, SCRIPT, *flags, sys.executable, "-c", code],
            cwd=self.root,
            env={name: str(self.root / folder) for name, folder in folders.items()} | variables,
            capture_output=True,
            text=True,
        )

    def install(self, *flags, **variables):
        """The variables that the install command is given, and the warnings."""
        result = self.run(SHOW_VARIABLES, *flags, **variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1]), result.stderr


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_a_host_with_no_gpu_compiles_no_cuda(host):
    host.add_nvcc(13)
    host.add_wheels()
    assert host.install() == (CPU_ONLY, "")
    assert not (host.root / "build").exists()


def test_the_tests_architectures_are_only_for_a_host_with_no_gpu(host):
    nvcc = host.add_nvcc(13)
    assert host.install("--without-gpu", "75;90") == ({"CUDACXX": nvcc, "CUDAARCHS": "75;90"}, "")
    host.add_driver(L4)
    assert host.install("--without-gpu", "75;90") == ({"CUDACXX": nvcc, "CUDAARCHS": "89"}, "")


def test_a_wheel_is_for_every_gpu_whatever_the_host_has(host):
    host.add_driver(L4)
    host.add_wheels()
    expected = ({"CUDACXX": host.fetched, "CUDAARCHS": None}, "")
    assert host.install("--every-gpu", CUDAARCHS="") == expected


def test_a_wheel_is_never_built_without_cuda(host):
    result = host.run("print('the command ran')", "--every-gpu")
    assert result.returncode == 1
    assert "the command ran" not in result.stdout
    assert "pip could not fetch cuda-toolkit" in result.stderr


def test_the_commands_status_is_passed_on(host):
    assert host.run("raise SystemExit(3)").returncode == 3


def test_a_host_with_only_a_driver_fetches_nvcc_once(host):
    host.add_driver(L4)
    host.add_wheels()
    expected = ({"CUDACXX": host.fetched, "CUDAARCHS": "89"}, "")
    assert host.install() == expected
    assert (host.root / "build/nvcc/nvidia/cu13/lib64").readlink() == Path("lib")
    (host.root / "index").rename(host.root / "offline")
    assert host.install() == expected


@pytest.mark.parametrize("name", ["bin/nvcc", "cuda/bin/nvcc"])
def test_an_installed_nvcc_compiles_for_the_gpus_that_are_present(host, name):
    host.add_driver(H100, T4, T4)
    nvcc = host.add_nvcc(12, name)
    assert host.install() == ({"CUDACXX": nvcc, "CUDAARCHS": "75;90"}, "")


def test_the_users_variables_win(host):
    host.add_driver(T4)
    host.add_nvcc(13)
    chosen = {"CUDACXX": host.add_nvcc(12, "other/nvcc"), "CUDAARCHS": "80-real;90"}
    assert host.install(**chosen) == (chosen, "")


def test_named_architectures_fetch_nvcc_with_no_gpu(host):
    host.add_wheels()
    assert host.install(CUDAARCHS="90") == ({"CUDACXX": host.fetched, "CUDAARCHS": "90"}, "")


@pytest.mark.parametrize(("version", "refuses_gcc"), [(11, False), (12, True)])
def test_the_wheels_replace_an_nvcc_that_does_not_work(host, version, refuses_gcc):
    host.add_driver(T4)
    host.add_nvcc(version, refuses_gcc=refuses_gcc)
    host.add_wheels()
    assert host.install() == ({"CUDACXX": host.fetched, "CUDAARCHS": "75"}, "")


def test_a_gpu_that_is_newer_than_nvcc_gets_ptx(host):
    host.add_driver("NVIDIA GeForce RTX 5090, 12.0")
    host.add_nvcc(12)
    assert host.install()[0]["CUDAARCHS"] == "90"


def test_an_old_gpu_is_left_out(host):
    host.add_nvcc(13)
    host.add_driver(V100, L4)
    variables, warnings = host.install()
    assert variables["CUDAARCHS"] == "89"
    assert "Tesla V100 has compute capability 7.0" in warnings

    host.add_driver(V100)
    variables, warnings = host.install()
    assert variables == CPU_ONLY
    assert "needs 7.5 or later" in warnings


@pytest.mark.parametrize("label", ["CUDA Version", "CUDA UMD Version"])
def test_an_old_driver_needs_an_nvcc_of_its_own_version(host, label):
    host.add_driver(T4, banner=f"{label}: 12.4")
    host.add_wheels()
    host.add_nvcc(13)
    variables, warnings = host.install()
    assert variables == CPU_ONLY
    assert "too new for the driver" in warnings
    assert "Update the driver to 580" in warnings
    assert not (host.root / "build").exists()

    nvcc = host.add_nvcc(12)
    assert host.install()[0] == {"CUDACXX": nvcc, "CUDAARCHS": "75"}


def test_a_failing_nvidia_smi_is_quoted(host):
    host.write("bin/nvidia-smi", "#!/bin/sh\necho Driver/library version mismatch; exit 18")
    variables, warnings = host.install()
    assert variables == CPU_ONLY
    assert "Driver/library version mismatch" in warnings


def test_a_failed_download_is_named(host):
    host.add_driver(T4)
    variables, warnings = host.install()
    assert variables == CPU_ONLY
    assert "pip could not fetch cuda-toolkit" in warnings
    assert "No matching distribution" in warnings


def test_a_new_gcc_gets_the_latest_wheels(host):
    host.add_driver(T4)
    host.add_wheels("13.0.*", refuses_gcc=True)
    host.add_wheels("13.*")
    assert host.install() == ({"CUDACXX": host.fetched, "CUDAARCHS": "75"}, "")


def test_a_gcc_that_every_nvcc_refuses_is_named(host):
    host.add_driver(T4)
    for version in ("13.0.*", "13.*"):
        host.add_wheels(version, refuses_gcc=True)
    variables, warnings = host.install()
    assert variables == CPU_ONLY
    assert "unsupported GNU version" in warnings
    assert "CUDAHOSTCXX" in warnings
    assert host.install(CUDAHOSTCXX="older-g++")[0]["CUDACXX"] == host.fetched
