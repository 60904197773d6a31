"""Small files that stand for a great deal of work are refused within a cap on time and memory."""

import pickle
from functools import partial

import pytest
import torch

from roiserve.convert.importers.rcnn import from_file
from roiserve.convert.importers.rcnn.settings import ImportOptions
from roiserve.convert.importers.resource_limits import (
    ResourceLimitError,
    ResourceLimits,
    run_with_limits,
)
from roiserve.core.errors import ModelError
from testing import source_models

ENCODE, HEX = b"c_codecs\nencode\n", b"X\x03\0\0\0hex"
PAST_A_CAP = "asks for more than|takes more than"
PICKLES = {
    "memo index": b"\x80\x02Nr\0\0\0\x10.",
    "nested encoding": b"\x80\x03" + ENCODE * 40 + b"C\x01a" + (HEX + b"\x86R") * 40 + b".",
    "shared tuples as a key": b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",
}
DOUBLING = "a = dict(x=1)\n" + "a = dict(x=a, y=a)\n" * 40


@pytest.fixture(autouse=True)
def _short_caps(monkeypatch):
    monkeypatch.setattr(from_file, "_BASE_SECONDS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PICKLES)
def test_a_costly_pickle_is_refused(tmp_path, kind):
    (path := tmp_path / "model.pkl").write_bytes(PICKLES[kind])
    with pytest.raises(ModelError, match=PAST_A_CAP):
        from_file.import_file(path, ImportOptions())


@pytest.mark.slow
def test_a_costly_configuration_is_refused(tmp_path):
    source_models.restore_recorded("mmdetection_soft_nms", tmp_path)
    (config := tmp_path / "config.py").write_text(DOUBLING)
    with pytest.raises(ModelError, match=PAST_A_CAP):
        from_file.import_file(tmp_path / "model.pth", ImportOptions(), config)


@pytest.mark.slow
def test_a_tensor_that_repeats_one_value_a_trillion_times_is_refused(tmp_path):
    source_models.restore_recorded("detectron2_cascade_mask_resnext", tmp_path)
    weights = from_file.read_checkpoint(tmp_path / "model.pth").contents["model"]
    weights["pixel_mean"] = torch.zeros(1).expand(10**12)
    torch.save({"model": dict(weights)}, tmp_path / "model.pth")
    with pytest.raises(ModelError, match=PAST_A_CAP):
        from_file.import_file(tmp_path / "model.pth", ImportOptions())


def test_a_capped_call_gives_its_result_or_its_error():
    caps = ResourceLimits(1, 50 << 20)
    assert run_with_limits(partial(pickle.loads, pickle.dumps([1])), caps) == [1]
    with pytest.raises(ValueError, match="invalid literal"):
        run_with_limits(partial(int, "x"), caps)
    with pytest.raises(ResourceLimitError, match="more than 50 MiB"):
        run_with_limits(partial(bytearray, 60 << 20), caps)
