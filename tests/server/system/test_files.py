"""Folders that are written whole or not at all."""

import subprocess
import sys

import pytest

from roiserve.core.errors import RoiserveError
from roiserve.system.files import atomic_folder

FILL_AND_WAIT = """
import sys, time
from pathlib import Path
from roiserve.system.files import atomic_folder
with atomic_folder(Path(sys.argv[1])) as staging:
    (staging / "half").touch()
    print(flush=True)
    time.sleep(1e4)
"""


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_run_does_not_block_its_rerun_but_a_live_one_does(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        (out / f".{'0' * 32}.partial").mkdir(parents=True)  # as a release has left it
    with subprocess.Popen(
        [sys.executable, "-c", FILL_AND_WAIT, out], stdout=subprocess.PIPE
    ) as run:
        try:
            run.stdout.readline()
            with pytest.raises(RoiserveError, match="another process"), atomic_folder(out):
                pass
        finally:
            run.kill()
    with atomic_folder(out) as staging:
        (staging / "whole").touch()
    assert sorted(tmp_path.rglob("*")) == [out, out / "whole"]
