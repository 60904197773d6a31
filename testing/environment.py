"""Where the checkout and the reference data are, and which CPU this is."""

import platform
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
ON_X86 = platform.machine() == "x86_64"
