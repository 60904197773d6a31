"""No process of ours lets a dependency report to its maker."""

import os
import subprocess
import sys

import pytest

from roiserve.system.subprocesses import child_command
from testing.server_process import PATIENCE

# It stops the process rather than let ONNX Runtime load with its telemetry on.
GUARD = """
import os, sys

def refuse_to_load(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1", "its telemetry is on"

sys.addaudithook(refuse_to_load)
"""
HUB_HEADERS = "from huggingface_hub.utils import build_hf_headers; print(build_hf_headers())"


def output_of(command, home):
    """With none of this process's variables, since some libraries stay quiet in CI."""
    variables = {"HOME": str(home), "PYTHONDONTWRITEBYTECODE": "1", "PATH": os.defpath}
    return subprocess.check_output(command, env=variables, text=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    "start", ["import roiserve, onnxruntime", "import roiserve_ort; roiserve_ort.register()"]
)
def test_onnx_runtime_stores_no_device_id(start, tmp_path):
    output_of([sys.executable, "-c", GUARD + start], tmp_path)
    assert list(tmp_path.rglob("*")) == []


def test_a_child_has_the_switch_before_its_module_runs(tmp_path):
    command = child_command("timeit", "-n1", "-r1", "-s", GUARD, "import onnxruntime")
    assert "1 loop" in output_of(command, tmp_path)
    assert list(tmp_path.rglob("*")) == []


@pytest.mark.parametrize("start", ["import roiserve", "import huggingface_hub.constants, roiserve"])
def test_the_hubs_client_does_not_describe_the_machine(start, tmp_path):
    headers = output_of([sys.executable, "-c", f"{start}; {HUB_HEADERS}"], tmp_path)
    assert "hf_hub/" in headers
    assert "torch/" not in headers
