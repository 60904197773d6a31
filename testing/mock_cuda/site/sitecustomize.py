"""Python runs this at the start of each process over the mock, since it is on PYTHONPATH."""

import sys
from importlib.util import spec_from_file_location

from testing.mock_cuda.patches import AFTER_IMPORT, FOLDER


class _Finder:
    """Swaps in the kernels that are linked to the mock, and patches modules as they load."""

    def find_spec(self, name, path=None, target=None):
        if name == "roiserve_ops._kernels":
            return spec_from_file_location(name, FOLDER / "_kernels.so")
        if name not in AFTER_IMPORT:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                AFTER_IMPORT[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Finder())
