"""`roiserve export` as a process."""

import signal
import subprocess

import pytest

from testing.server_process import PATIENCE, ROISERVE, wait_until


@pytest.mark.slow
def test_sigterm_ends_an_export_and_leaves_nothing(seeded_hub, model_folder, tmp_path):
    with subprocess.Popen([*ROISERVE, "export", model_folder, "--out", tmp_path / "out"]) as run:
        wait_until(lambda: any(tmp_path.iterdir()))
        run.terminate()
        assert run.wait(PATIENCE) == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
