"""The GPU check's driver, on steps that pass, fail, hang and cannot run, and its counts."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.driver import Driver, Step
from benchmarks.gpu_check.results import read_tables
from testing.environment import ROOT
from testing.mock_cuda.plugin import environment_or_skip
from testing.server_process import PATIENCE, wait_until

RECORD = "from benchmarks.gpu_check.results import *; record('Figures', speed=2.0)"


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path))
    return tmp_path


def step(name, script, seconds=PATIENCE, **settings):
    return Step(name, [sys.executable, "-c", script], seconds, **settings)


def outcomes():
    return {row["step"]: (row["status"], row["note"]) for row in read_tables()["Steps"]}


def test_a_step_that_hangs_or_fails_costs_only_itself_and_what_needs_it(out):
    steps = [
        step("hangs", "import signal; signal.pause()", seconds=0.1),
        step("fails", f"{RECORD}; exit('the cause')"),
        step("dependent", "", needs=["hangs"]),
        Step("absent", ["no-such-program"], PATIENCE),
        step(
            "last",
            "from benchmarks.gpu_check.results import *; exit(len(read_tables()['Steps']) - 4)",
            alone=True,
        ),
    ]
    assert not Driver(PATIENCE).run(steps)
    assert outcomes() == {
        "hangs": ("timed out", ""),
        "fails": ("failed", "the cause"),
        "dependent": ("not run", "it needs hangs"),
        "absent": ("not run", "no-such-program is not on PATH"),
        "last": ("passed", ""),
    }
    assert read_tables()["Figures"] == [{"speed": 2.0}]
    assert "| hangs | timed out |" in (out / "summary.md").read_text()


def test_the_whole_run_has_a_limit_too():
    Driver(0.1).run([step("hangs", "import signal; signal.pause()"), step("late", "", alone=True)])
    assert outcomes()["late"] == ("not run", "no time was left")


def test_what_a_step_leaves_running_is_ended(out):
    assert Driver(PATIENCE).run(
        [Step("it", ["sh", "-c", f"sleep inf & echo $! > {out}/pid"], PATIENCE)]
    )
    command_line = Path("/proc", (out / "pid").read_text().strip(), "cmdline")

    def has_ended():
        try:
            return not command_line.read_text()
        except OSError:
            return True

    wait_until(has_ended)


@pytest.mark.slow
def test_the_counts_of_full_size_models_stay_within_their_limits(out, monkeypatch):
    environment_or_skip()
    monkeypatch.setenv("DEVICE", "mock")
    check = subprocess.run([sys.executable, "-m", "benchmarks.gpu_check"], cwd=ROOT)
    assert check.returncode == 0, (out / "steps.log").read_text()
    assert len(read_tables()["Counts on the mock"]) == 9
