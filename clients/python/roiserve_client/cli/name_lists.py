"""Holds the names of millions of files in little memory."""

from __future__ import annotations

import hashlib
import json
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from queue import SimpleQueue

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
        self._chunks: SimpleQueue[bytes | None] = SimpleQueue()
        self._names: deque[str] = deque()
        self._error: Exception | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._list, args=[names], name="listing", daemon=True).start()

    def __next__(self) -> str:
        with self._lock:
            while not self._names:
                if (chunk := self._chunks.get()) is None:
                    self._chunks.put(None)  # for the other threads
                    error, self._error = self._error, None
                    raise error or StopIteration
                self._names.extend(unpack(chunk))
            return self._names.popleft()

    def _list(self, names: Iterable[str]) -> None:
        chunk = []
        try:
            for name in names:
                chunk.append(name)
                self.count += 1
                if len(chunk) == _NAMES_PER_CHUNK or self._chunks.empty():
                    self._chunks.put(pack(chunk))
                    chunk = []
        except Exception as error:
            self._error = error
        self._chunks.put(pack(chunk))
        self.is_counted = True
        self._chunks.put(None)


def pack(names: list[str]) -> bytes:
    return zlib.compress(json.dumps(names).encode(), 1)


def unpack(chunk: bytes) -> list[str]:
    return list(json.loads(zlib.decompress(chunk)))
