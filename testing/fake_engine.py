"""An engine that does as a test tells it, behind the real server.

An image's width is its name, and some widths are faults. As a program, this is the real command
with such engines, which wait for any files that GATE and WARM_UP_GATE name to exist.
"""

import os
import threading
import time
from pathlib import Path

import numpy as np
import torch

from roiserve.core.errors import DeviceFailure, ModelError
from roiserve.core.images import Size
from roiserve.core.instances import Instances
from roiserve.engines import model_sources
from roiserve.engines.engine import BatchResult, Engine, blank_batch
from roiserve.engines.plan import Plan
from roiserve.engines.pytorch.overflow import require_no_overflow
from testing.specs import small_spec

BREAKS_THE_MODEL, BREAKS_THE_DEVICE, HANGS, NEVER_FITS, OVERFLOWS = 113, 114, 115, 116, 117


class Gate(threading.Event):
    def wait(self, timeout=60):
        assert super().wait(timeout)


class StandIn:
    """A model's source, and the record of what its engines were given."""

    def __init__(self, name="gated", batch_size=3):
        self.plan = Plan(batch_size=batch_size)
        self.name, self.version, self.batches, self.devices = name, 1, [], []
        self.gate, self.warm_up_gate, self.images_that_fit = Gate(), Gate(), 99
        self.warm_up_gate.set()
        self.urgent, self.due_when_idle = [], []
        """The widths of the batches that its engines ask to prepare while they serve."""
        self.answers = {}
        """The `Instances` to give for a width, in place of one red box."""

    def fingerprint(self):
        return self.version

    def open(self, device):
        self.opened_by = threading.current_thread()
        if self.version < 0:
            raise ModelError("half a file")
        return _Engine(self, device)


class _Engine(Engine):
    def __init__(self, source, device):
        super().__init__(source.name, small_spec(None), torch.device("cpu"), source.plan)
        self.source, self.place, self.digest = source, device, str(source.version)

    def next_batch_to_prepare(self, is_idle):
        widths = self.source.urgent or (self.source.due_when_idle if is_idle else [])
        return blank_batch(1, Size(100, widths.pop(0))) if widths else None

    def prepare(self, images):
        self.source.warm_up_gate.wait()
        if images[0].canvas.height == 100:  # one of those
            self.run(images)

    def _start(self, images):
        widths = [image.original.width for image in images]
        self.source.batches.append(widths)
        self.source.devices.append(self.place)
        self.source.gate.wait()
        if BREAKS_THE_MODEL in widths:
            raise RuntimeError("a detail for the log alone")
        if BREAKS_THE_DEVICE in widths:
            raise DeviceFailure("cuda:0 has failed: an illegal memory access")
        if OVERFLOWS in widths:
            require_no_overflow(torch.tensor([[torch.inf]]))
        if HANGS in widths:
            threading.Event().wait()
        if NEVER_FITS in widths or len(widths) > self.source.images_that_fit:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return lambda: BatchResult([self._answer(width) for width in widths], {})

    def _answer(self, width):
        if width in self.source.answers:
            return self.source.answers[width]
        box = np.array([[0, 0, width, int(self.digest)]], np.float32)
        return Instances(box, np.float32([0.9]), np.array([2]), self.spec.labels)


class _FileGate:
    def __init__(self, variable):
        self._path = Path(os.environ.get(variable, "."))

    def wait(self):
        while not self._path.exists():
            time.sleep(0.005)


def _source(name, *_):
    source = StandIn(name)
    source.gate, source.warm_up_gate = _FileGate("GATE"), _FileGate("WARM_UP_GATE")
    return source


if __name__ == "__main__":
    from roiserve.cli.main import main

    model_sources.named_source = _source
    main()
