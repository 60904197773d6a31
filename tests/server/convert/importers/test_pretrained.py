"""The download behind a published name is a pickle, and is trusted no more than any other."""

import os

import pytest
import torch
from torchvision.models import get_model_weights

from roiserve.convert.importers import pretrained
from roiserve.core.errors import ModelError

NAME = "fasterrcnn_mobilenet_v3_large_320_fpn"


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Where torchvision keeps the file."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    return cache / get_model_weights(NAME).COCO_V1.url.rpartition("/")[2]


@pytest.mark.slow
def test_it_is_read_in_a_child_and_its_code_is_not_run(download, tmp_path, monkeypatch):
    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, download)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("this process read it"))
    with pytest.raises(ModelError, match=r"Delete it.*mkdir', which was not run$"):
        pretrained.resolve_pretrained(NAME)
    assert not (tmp_path / "ran").exists()
    assert not pretrained.cached_folder(NAME).exists()


def test_a_damaged_one_is_named(download):
    download.write_bytes(b"<html>Sign in to the network</html>")
    with pytest.raises(ModelError, match=rf"{download.name}\. Delete it.*not a checkpoint"):
        pretrained.pretrained_model(NAME)


def test_a_download_is_checked_against_the_hash_in_its_name(download, tmp_path):
    source = tmp_path / "weights-ba7816bf.pth"  # how the SHA-256 of "abc" starts
    source.write_bytes(b"abd")
    with pytest.raises(ModelError, match=r"invalid hash value.*Download it another way"):
        pretrained._download(source.as_uri())
    source.write_bytes(b"abc")
    assert pretrained._download(source.as_uri()) == download.with_name(source.name)
    assert download.with_name(source.name).read_bytes() == b"abc"
