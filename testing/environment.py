"""Where the checkout and the reference data are, and what the tests run on."""

import os
import platform
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
ON_X86 = platform.machine() == "x86_64"
SANITIZED = os.environ.get("SANITIZED_KERNELS")
"""The kernels' build under ASan and UBSan, in the run that tests/ops/test_emulated.py starts."""
