"""A model that cannot fit is refused at its load."""

import json
import shutil

import pytest

from roiserve.core.errors import ModelError
from roiserve.engines import memory_estimate
from roiserve.engines.factory import open_engine


def test_a_stray_zero_is_refused_before_anything_runs(model_folder, tmp_path, monkeypatch):
    spec_file = shutil.copytree(model_folder, tmp_path / "large") / "model.json"
    spec = json.loads(spec_file.read_text())
    spec["preprocessing"] |= {"short_side": 4480, "long_side": 5760}
    spec_file.write_text(json.dumps(spec))
    for name in ("memory_bytes", "available_memory_bytes"):  # it would just fit, but for the queues
        monkeypatch.setattr(memory_estimate, name, lambda: 24 << 30)
    with pytest.raises(ModelError, match=r"mine would need about .* GB .* 4480 by 5760"):
        open_engine(str(spec_file.parent), "cpu", name="mine")
