"""The choice of devices."""

import pytest

from roiserve.core.errors import ModelError
from roiserve.engines.hardware import choose_devices


def test_several_devices_must_be_different_gpus():
    with pytest.raises(ModelError, match="different GPUs"):
        choose_devices("cpu,cpu")
