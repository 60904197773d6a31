"""Where the served models come from: the command line's arguments, and a directory."""

import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from roiserve.convert.importers.pretrained import cached_folder, is_pretrained_name
from roiserve.core.errors import ModelError
from roiserve.engines import factory
from roiserve.engines.engine import Engine
from roiserve.engines.plan import PlanOptions
from roiserve.store.folder import MODEL_FILES, find_folder
from roiserve_common.terminal import printable


@dataclass(frozen=True)
class FolderSource:
    """A model as its folder holds it, whenever it is opened."""

    name: str
    path: Path
    options: PlanOptions
    published: str = ""
    """The name of the torchvision model that the folder caches. Opening it makes the folder."""

    def fingerprint(self) -> Hashable:
        """Changes with the files. It follows links, so pointing one elsewhere is a change."""
        if self.published:  # the cache is written during the first load, and never again
            return self.published
        files = []
        for name in MODEL_FILES:
            with suppress(OSError):
                status = (self.path / name).stat()
                files.append((name, status.st_ino, status.st_size, status.st_ctime_ns))
        return tuple(files)

    def open(self, device: str) -> Engine:
        return factory.open_engine(
            self.published or str(self.path), device, self.options, self.name
        )


def named_source(argument: str, options: PlanOptions) -> FolderSource:
    """Reads a built-in or published name, a folder, or NAME=PATH. A path that exists wins."""
    name, has_name, model = argument.partition("=")
    if not has_name or "/" in name or os.path.lexists(argument):
        return _resolve_source("", argument, options)
    if not (name and name.isprintable() and model):
        raise ModelError(f"{argument!r} must have the form NAME=PATH, with a printable name")
    return _resolve_source(name, os.path.expanduser(model), options)  # noqa: PTH111


def _resolve_source(name: str, model: str, options: PlanOptions) -> FolderSource:
    if is_pretrained_name(model):
        return FolderSource(name or model, cached_folder(model), options, published=model)
    path = find_folder(model)
    return FolderSource(name or printable(path.name), path, options)


def sources_in(directory: Path, options: PlanOptions) -> list[FolderSource]:
    """A source for each subfolder, by name. Hidden ones, such as a copy under way, are skipped."""
    try:
        folders = sorted(path for path in directory.absolute().iterdir() if _may_be_a_model(path))
    except OSError as error:
        raise ModelError(f"cannot read --model-dir {directory}: {error.strerror}") from None
    return [FolderSource(printable(path.name), path, options) for path in folders]


def _may_be_a_model(path: Path) -> bool:
    is_hidden = path.name.startswith(".") or path.name == "lost+found"
    return not is_hidden and os.path.isdir(path)  # noqa: PTH112 - this one never raises
