"""Turns a file into its rows, by `detect`'s own code. Each of a cluster's workers has one too."""

from __future__ import annotations

import errno
import stat
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from grpc import StatusCode

from roiserve_client._blocking_client import BlockingClient
from roiserve_client.cli.batch import object_stores
from roiserve_client.cli.batch.names import is_local, path_of
from roiserve_client.cli.batch.rows import FileRows, Postponed
from roiserve_client.cli.batch.vetting import (
    FAULTS_OF_A_FILE,
    CrashesTheServer,
    QuarantineClient,
    VettedClient,
    require_valid,
)
from roiserve_client.cli.clips import detect_clip
from roiserve_client.cli.detect import detect_map
from roiserve_client.cli.entries import Entry
from roiserve_client.cli.job import Job
from roiserve_client.cli.sources import Sources
from roiserve_client.cli.stills import still_entries, still_entry
from roiserve_client.results import Model, find_model
from roiserve_common.errors import Error, MissingExtra, invalid

_BYTES_PER_CALL = 2 << 20  # so that fewer large files are in hand at once
_MAX_PAGES, _MAX_CLIPS = 16, 2
_MAX_SUFFIX = 16
_NO_SUCH_FILE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
_FAULTS_OF_THE_MACHINE = {
    *(errno.EACCES, errno.ENOENT),  # the second is for a file that goes while it is being read
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC),
}


class Worker:
    """Threads share it, and each call of `process` takes one file."""

    def __init__(
        self, clients: Sequence[BlockingClient], settings: Mapping[str, Any], concurrency: int
    ) -> None:
        """Waits for one of the clients' servers. `concurrency` is for each."""
        vetted = [VettedClient(client) for client in clients]
        self._client = QuarantineClient(vetted)
        self.model = find_model(settings["model"], self._client.list_models())
        for client in vetted:
            client.model_version = self.model.version
        self._settings = {**settings, "model": self.model.name}
        self._are_settings_valid = False
        self.concurrency = concurrency * len(clients)
        self._bytes = _Budget(self.concurrency * _BYTES_PER_CALL)
        self._pages = ThreadPoolExecutor(_MAX_PAGES)
        self._clips = threading.Semaphore(_MAX_CLIPS)
        self._maps = threading.Lock()  # GDAL's settings and its cache are the whole process's

    def process(self, name: str) -> FileRows | Postponed:
        """Raises `Error` if the whole job must stop."""
        job = _FileJob(self._client, self.model, self._settings, name)
        try:
            with _on_disk(name) as path:
                self._detect(job, path)
        except (MissingExtra, CrashesTheServer) as error:
            return Postponed(name, str(error))
        except Error as error:
            if error.code is StatusCode.UNAVAILABLE:  # the file may be what broke a local device
                raise Error(error.code, f"{error} (the job stopped at {name})") from None
            raise
        except Exception as error:
            return Postponed(name, f"{type(error).__name__}: {error}")
        if job.rows.error and not self._are_settings_valid:
            require_valid(self._client, self._settings)
            self._are_settings_valid = True
        return job.rows

    def close(self) -> None:
        self._client.close()
        self._pages.shutdown(wait=False, cancel_futures=True)

    def _detect(self, job: _FileJob, path: Path) -> None:
        try:
            status = path.stat()
        except OSError as error:
            if error.errno not in _NO_SUCH_FILE:
                raise
            job.rows.is_missing = True
            job.record(Entry(path, invalid("it does not exist")))
            return
        if not stat.S_ISREG(status.st_mode):  # a pipe would be waited on for ever
            job.record(Entry(path, invalid("it is not a regular file")))
            return
        sources = Sources([path], job.settings)
        if sources.maps:
            with self._maps:
                detect_map(job, path)
        elif sources.clips:
            with self._clips:
                detect_clip(job, path)
        elif not sources.stills:
            job.record(Entry(path, invalid("it has no pages")))
        elif sources.stills[0].number:
            for entry in still_entries(job, sources, self._pages, _MAX_PAGES):
                job.record(entry)
        else:
            with self._bytes.reserve(status.st_size):
                job.record(still_entry(job, sources.stills[0]))


class _FileJob(Job):
    """Gathers one file's entries as rows. A failure that is not the file's own is raised."""

    def __init__(
        self, client: BlockingClient, model: Model, settings: Mapping[str, Any], name: str
    ) -> None:
        super().__init__(client, model, settings)
        self.rows = FileRows(name, model.version)

    def record(self, entry: Entry) -> None:
        if isinstance(error := entry.outcome, Error):
            if isinstance(error, MissingExtra) or error.code not in FAULTS_OF_A_FILE:
                raise error
            if isinstance(cause := error.__context__, OSError) and _is_the_machines(cause):
                raise cause
        self.rows.add(entry)


def _is_the_machines(fault: OSError) -> bool:
    """Only Python's own errors count, since FFmpeg gives EIO for a clip that is cut short."""
    return type(fault).__module__ == "builtins" and fault.errno in _FAULTS_OF_THE_MACHINE


@contextmanager
def _on_disk(name: str) -> Iterator[Path]:
    """A file's path. An object is downloaded for the block, if it exists."""
    if is_local(name):
        yield path_of(name)
        return
    with TemporaryDirectory(prefix="roiserve-") as scratch:
        path = Path(scratch, "object" + PurePosixPath(name).suffix[:_MAX_SUFFIX])
        try:
            object_stores.download(name, path)
        except FileNotFoundError:
            path.unlink(missing_ok=True)
        yield path


class _Budget:
    """Bounds the bytes in hand. A file that is larger than all of it goes alone."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._turn, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        size = min(size, self._total)
        with self._turn, self._changed:  # in turn, or small files would starve a large one
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify()
