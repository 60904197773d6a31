"""The hub's cache."""

import errno
import os

import pytest

from roiserve.core.errors import ModelError
from roiserve.store import hub


@pytest.mark.parametrize("fault", [errno.EACCES, errno.EROFS, errno.ENOSPC])
def test_an_unwritable_hub_cache_is_named_as_such(monkeypatch, fault):
    def download(*_, **__):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(ModelError, match=f"{os.strerror(fault)}. Set HF_HUB_CACHE"):
        hub.load_backbone(hub.DETR_RESNET_50)
