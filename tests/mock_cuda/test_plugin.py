"""What happens in a worker shows in the ordinary run."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from testing.mock_cuda import build
from testing.mock_cuda.plugin import environment_or_skip

EXAMPLES = """
import ctypes, os, pytest
from testing.mock_cuda import counters

over_mock = pytest.mark.mock_cuda
cuda = ctypes.CDLL(None)

@pytest.fixture(scope="module")
def earlier():
    return []

@pytest.fixture
def fails_at_the_end():
    yield
    raise OSError("in the teardown")

def test_unmarked():
    assert not counters.is_over_mock()

@over_mock
def test_first(earlier):
    earlier.append(cuda.cudaSetDevice(0))

@over_mock
def test_shares_the_worker_and_its_fixtures(earlier):
    assert earlier and counters.snapshot().contexts

@over_mock(fresh=True)
def test_fresh():
    assert not counters.snapshot().contexts

@over_mock(gpus=3)
def test_other_settings():
    assert len(counters.snapshot().device_bytes) == 3

@over_mock
def test_assertion():
    assert 1 + 1 == 3

@over_mock
def test_teardown(fails_at_the_end):
    pass

@over_mock
def test_violation():
    cuda.cudaStreamBeginCapture(None, 0)

@over_mock
def test_skip():
    pytest.skip("a reason")

@over_mock
def test_crash():
    print("last words")
    os._exit(7)

@over_mock
def test_after_the_crash():
    assert counters.is_over_mock()
"""


@pytest.mark.slow
def test_each_outcome_is_reported(tmp_path):
    environment_or_skip()
    (tmp_path / "test_examples.py").write_text(EXAMPLES)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = mock_cuda\n")
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "testing.mock_cuda.plugin",
            "--junit-xml=report.xml",
        ],
        cwd=tmp_path,
        env=variables | {"PYTHONPATH": str(build.ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    not_passed = {case.get("name"): (one.tag, one.text) for case in cases for one in case}
    expected = {
        "test_assertion": ("failure", "assert (1 + 1) == 3"),
        "test_teardown": ("failure", "OSError: in the teardown"),
        "test_violation": ("failure", "a capture of the legacy stream"),
        "test_skip": ("skipped", "a reason"),
        "test_crash": ("failure", "status 7:\nlast words"),
    }
    assert len(cases) == EXAMPLES.count("def test_")
    assert not_passed.keys() == expected.keys()
    for name, (outcome, text) in expected.items():
        assert not_passed[name][0] == outcome
        assert text in not_passed[name][1]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_build_without_cuda_skips_except_in_ci(tmp_path, monkeypatch, ci, outcome):
    monkeypatch.setattr(build, "ROOT", tmp_path)
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome.Exception, match="the mock of CUDA needs"):
        environment_or_skip()
