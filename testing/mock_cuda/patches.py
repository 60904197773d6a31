"""What changes in our own modules, in every Python process over the mock.

Front ends load this too, so a patch imports what it needs inside its function.
"""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from testing.mock_cuda import pretending

FOLDER = Path(os.environ["MOCK_CUDA_FOLDER"])


def _use_relinked_library(roiserve_ort: ModuleType) -> None:
    roiserve_ort.library_path = lambda: FOLDER / "libroiserve_ort.so"


AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "roiserve_ort": _use_relinked_library,
    "roiserve.engines.pytorch.cuda": pretending.find_some_objects,
    "roiserve.engines.autotune.self_check": pretending.trust_the_kernels,
    "roiserve.engines.autotune.search": pretending.trust_the_answers,
}
"""By a module's name, a function that gets the module before any importer does."""
