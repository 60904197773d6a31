"""A device's errors, as the scheduler gets them."""

import weakref

import pytest
import torch

from roiserve.core.errors import DeviceMemoryError
from roiserve.engines.device_errors import translate_device_errors


def test_a_failed_batchs_tensors_are_freed_before_it_is_tried_again():
    def forward():
        activations = torch.ones(1)
        held.append(weakref.ref(activations))
        raise torch.OutOfMemoryError("CUDA out of memory")

    held = []
    with pytest.raises(DeviceMemoryError) as failure:
        translate_device_errors(torch.device("cpu"))(forward)()
    assert failure.value.__context__ is not None
    assert held[0]() is None
