"""Parallelism over images, which uses a CPU better than parallelism inside each small operator."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

_MAX_ON_GPU = 4  # each holds an image's activations


@contextmanager
def image_workers(device: torch.device) -> Iterator[ThreadPoolExecutor]:
    """A pool that takes over PyTorch's threads: one worker each, running operators serially."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    count = threads if device.type == "cpu" else min(threads, _MAX_ON_GPU)
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
