"""Small files that stand for a great deal of work are refused within a cap on time and memory."""

import pickle
from functools import partial

import pytest
import torch

from roiserve.convert.importers.rcnn import files
from roiserve.convert.importers.rcnn.settings import Choices
from roiserve.convert.importers.resource_limits import CapError, Caps, run_capped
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
    monkeypatch.setattr(files, "_BASE_SECONDS", 1)


@pytest.mark.parametrize("kind", PICKLES)
def test_a_costly_pickle_is_refused(tmp_path, kind):
    (path := tmp_path / "model.pkl").write_bytes(PICKLES[kind])
    with pytest.raises(ModelError, match=PAST_A_CAP):
        files.from_file(path, Choices())


def test_a_costly_configuration_is_refused(tmp_path):
    source_models.restore_recorded("detectron2_cascade_mask_resnext", tmp_path)
    (config := tmp_path / "config.py").write_text(DOUBLING)
    with pytest.raises(ModelError, match=PAST_A_CAP):
        files.from_file(tmp_path / "model.pth", Choices(), config)


def test_a_tensor_that_repeats_one_value_a_trillion_times_is_refused(tmp_path):
    source_models.restore_recorded("detectron2_cascade_mask_resnext", tmp_path)
    weights = files.read_checkpoint(tmp_path / "model.pth").contents["model"]
    weights["pixel_mean"] = torch.zeros(1).expand(10**12)
    torch.save({"model": dict(weights)}, tmp_path / "model.pth")
    with pytest.raises(ModelError, match=PAST_A_CAP):
        files.from_file(tmp_path / "model.pth", Choices())


def test_a_capped_call_gives_its_result_or_its_error():
    caps = Caps(1, 50 << 20)
    assert run_capped(partial(pickle.loads, pickle.dumps([1])), caps) == [1]
    with pytest.raises(ValueError, match="invalid literal"):
        run_capped(partial(int, "x"), caps)
    with pytest.raises(CapError, match="more than 50 MiB"):
        run_capped(partial(bytearray, 60 << 20), caps)
