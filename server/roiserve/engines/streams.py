"""The CUDA streams that all engines on one GPU share, and the lock that guards them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# PyTorch hands out each priority's streams in turn, and nvJPEG draws on the ordinary ones.
_HIGH_PRIORITY = -1


class DeviceStreams:
    """One GPU's streams. Work on different streams can overlap."""

    def __init__(self, device: torch.device) -> None:
        self.uploads = torch.cuda.Stream(device, _HIGH_PRIORITY)
        self.boxes = torch.cuda.Stream(device, _HIGH_PRIORITY)
        self.instance_heads = torch.cuda.Stream(device, _HIGH_PRIORITY)
        self.downloads = torch.cuda.Stream(device, _HIGH_PRIORITY)
        self.lock = threading.RLock()
        """Held by whoever uses `boxes` or `instance_heads`, since those may be under capture."""


_BY_DEVICE: dict[torch.device, DeviceStreams] = {}


def device_streams(device: torch.device) -> DeviceStreams:
    return _BY_DEVICE.get(device) or _BY_DEVICE.setdefault(device, DeviceStreams(device))


@contextmanager
def pause_launches() -> Iterator[None]:
    """Keeps every engine from queueing work. The caller must not hold a GPU's lock."""
    with ExitStack() as locks:
        for streams in list(_BY_DEVICE.values()):
            locks.enter_context(streams.lock)
        yield
