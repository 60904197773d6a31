"""Holds the names of millions of files in little memory."""

from __future__ import annotations

import hashlib
import json
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

_NAMES_PER_CHUNK = 1024


class NameSet:
    """Keeps a 16-byte digest of each name, where a `set` would take ten times as much."""

    def __init__(self) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)

    def __contains__(self, name: str) -> bool:
        bucket, digest = self._find(name)
        return digest in bucket

    def add(self, name: str) -> bool:
        """Returns whether the name is new."""
        bucket, digest = self._find(name)
        if digest in bucket:
            return False
        bucket += digest
        return True

    def _find(self, name: str) -> tuple[bytearray, bytes]:
        digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=18).digest()
        return self._buckets[digest[:2]], digest[2:]


class Backlog(Iterator[str]):
    """Names that a thread lists ahead of their use, so that work starts before they are counted.

    Threads may share it. The names wait compressed, and an error in listing comes in its turn.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.count = 0
        """The names that have been listed so far."""
        self.is_counted = False
        # Names gather in `_newest`, wait packed in `_chunks`, and are handed out from `_names`.
        self._newest: list[str] = []
        self._chunks: deque[bytes] = deque()
        self._names: deque[str] = deque()
        self._error: Exception | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._list, args=[names], name="listing", daemon=True).start()

    def __next__(self) -> str:
        with self._changed:
            while not self._names:
                if self._chunks:
                    self._names.extend(unpack(self._chunks.popleft()))
                elif self._newest:  # the listing may stall before it fills their chunk
                    self._names.extend(self._newest)
                    self._newest.clear()
                elif self.is_counted:
                    error, self._error = self._error, None
                    raise error or StopIteration
                else:
                    self._changed.wait()
            return self._names.popleft()

    def _list(self, names: Iterable[str]) -> None:
        try:
            for name in names:
                self._add(name)
        except Exception as error:
            self._error = error
        with self._changed:
            self.is_counted = True
            self._changed.notify_all()

    def _add(self, name: str) -> None:
        with self._changed:
            self.count += 1
            self._newest.append(name)
            if len(self._newest) == _NAMES_PER_CHUNK:
                self._chunks.append(pack(self._newest))
                self._newest.clear()
            self._changed.notify()


def pack(names: list[str]) -> bytes:
    return zlib.compress(json.dumps(names).encode(), 1)


def unpack(chunk: bytes) -> list[str]:
    return list(json.loads(zlib.decompress(chunk)))
