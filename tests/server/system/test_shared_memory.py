"""Anonymous shared files."""

import os

import pytest

from roiserve.front_ends.arena import create_arena
from roiserve.service.shared_counters import SharedCounters
from roiserve.system.shared_memory import create_shared_file


def test_shared_memory_is_made_without_the_call_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for descriptor in (create_arena(1 << 20), SharedCounters.create(2).descriptor):
        assert os.pread(descriptor, 4, 0) == bytes(4)
        assert not os.get_inheritable(descriptor)
        os.close(descriptor)


def test_shared_memory_that_cannot_be_made_gives_the_systems_reason():
    with pytest.raises(OSError, match="Invalid argument"):
        create_shared_file("a label that is too long " * 20, 1)
