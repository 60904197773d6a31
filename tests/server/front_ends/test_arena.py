"""The shared memory of decoded images."""

import os

import numpy as np
import pytest

from roiserve.core.errors import QueueFullError
from roiserve.front_ends.arena import Arena, create_arena


def test_an_arena_keeps_its_images_apart_and_gets_all_its_room_back():
    descriptor, random = create_arena(1 << 20), np.random.default_rng(0)
    arena, stored = Arena(descriptor), {}
    for _ in range(500):
        if stored and random.random() < 0.45:
            offset = int(random.choice(list(stored)))
            pixels = stored.pop(offset)
            assert os.pread(descriptor, pixels.nbytes, offset) == pixels.tobytes()
            arena.free(offset)
        elif sum(one.nbytes for one in stored.values()) < 200_000:
            pixels = random.integers(256, size=random.integers(1, 30_000), dtype=np.uint8)
            stored[arena.store(pixels)] = pixels
    with pytest.raises(QueueFullError):
        arena.store(np.zeros(1 << 20, np.uint8))
    for offset in stored:
        arena.free(offset)
    assert arena.store(np.zeros(1 << 20, np.uint8)) == 0
