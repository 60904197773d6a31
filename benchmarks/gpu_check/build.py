"""Builds roiserve for the card at hand, unless this Python has it installed. No network is used."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

from benchmarks.gpu_check.results import IS_REHEARSAL, MODELS, ROOT, WORK


def main() -> None:
    for stale in (WORK / "site", MODELS):
        shutil.rmtree(stale, ignore_errors=True)
    if any(distributions(name="roiserve")):
        return
    os.environ["CUDAARCHS"] = "90-real" if IS_REHEARSAL else "native"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    folders = ["--target", str(WORK / "site"), "--config-settings", f"build-dir={WORK / 'cmake'}"]
    packages = [str(ROOT), *map(str, (ROOT / "build" / "wheels").glob("*.whl"))]
    command = [sys.executable, "-m", "pip", "install", *offline, *folders, *packages]
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
