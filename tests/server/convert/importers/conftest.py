from functools import cache

import pytest

from testing.server_process import roiserve_here
from testing.source_models import restore_recorded


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """Gives a recorded model's folder, what its import printed, and the recorded answers."""

    @cache
    def import_recorded(name):
        folder = tmp_path_factory.mktemp(name)
        answers = restore_recorded(name, folder)
        printed = roiserve_here("import", folder / "model.pth", "--out", folder / "out")
        (folder / "model.pth").unlink()
        return str(folder / "out"), printed, answers

    return import_recorded
