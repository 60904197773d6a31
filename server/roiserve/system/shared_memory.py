"""Memory that several processes map.

It is an anonymous file, and not one in /dev/shm, which a container keeps small. It has no name to
leak, and takes memory only where it has been written.
"""

import ctypes
import os

_MFD_CLOEXEC = 1


def create_shared_file(label: str, size: int) -> int:
    """Returns the descriptor of `size` zero bytes. The label is only shown in /proc."""
    libc = ctypes.CDLL(None, use_errno=True)  # conda's Python has no os.memfd_create
    descriptor: int = libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), label)
    os.ftruncate(descriptor, size)
    return descriptor
