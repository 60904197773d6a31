"""Child processes."""

import os
import subprocess
import sys

from roiserve.system.subprocesses import child_command
from testing.server_process import PATIENCE


def test_a_child_ends_with_its_parent(tmp_path):
    (tmp_path / "waiting.py").write_text("import time; print(flush=True); time.sleep(1e4)")
    start = f"import subprocess; from {child_command.__module__} import child_command; "
    start += "subprocess.run(child_command('waiting'))"
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", start], stdout=subprocess.PIPE, env=variables
    ) as run:
        assert run.stdout.readline() == b"\n"
        run.kill()
        assert run.communicate(timeout=PATIENCE)[0] == b""  # the pipe ends only with the child
