"""Finding the images in folders, and keeping track of their detection."""

import logging
import os
import re
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

import grpc

from roiserve_client._coco import coco_results
from roiserve_client._credentials import File
from roiserve_client._earlier_files import SPARE_SUFFIX
from roiserve_client._errors import Error, invalid
from roiserve_client._images import IMAGE_SUFFIXES
from roiserve_client._pages import Page
from roiserve_client._progress import progress_bar
from roiserve_client._results import Model, Result
from roiserve_client._text import without_passwords

_NOT_IMAGES = {  # labels and notes, which lie beside images
    *(".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".names", ".md", ".xmp"),
    *(".db", ".ini", ".cache", SPARE_SUFFIX),
}
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # a path has lost its second slash
_MAX_NAMED = 10
_Image = TypeVar("_Image")
_log = logging.getLogger("roiserve_client")


def find_images(
    paths: File | Iterable[File],
    skip: Iterable[Path | None] = (),
    suffixes: Collection[str] = IMAGE_SUFFIXES,
) -> list[Path]:
    """Files as given, and the images anywhere below folders, but for hidden ones and `skip`."""
    skipped = {folder.resolve() for folder in skip if folder}
    images = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if _URL.match(str(path)) and not os.path.lexists(path):
            url = without_passwords(str(path).replace(":/", "://", 1))
            raise invalid(
                f"{url} is a URL, and roiserve fetches none. Save the file first, or pipe it in: "
                f"curl -sL URL | roiserve detect -"
            )
        if not path.exists():
            raise invalid(f"{path} does not exist")
        found = _images_below(path, skipped, suffixes) if path.is_dir() else [path]
        if not found:
            raise invalid(f"{path} holds no images ({', '.join(sorted(suffixes))})")
        images += found
    return list(dict.fromkeys(images))


def _images_below(folder: Path, skip: set[Path], suffixes: Collection[str]) -> list[Path]:
    """Warns of the other files, which may be images in a format that the server cannot read."""
    files, known = list(_below(folder, skip)), {*suffixes, *_NOT_IMAGES}
    others = [str(one) for one in files if one.suffix.lower() not in known]
    if others:
        named = ", ".join(map(repr, others[:_MAX_NAMED]))
        more = f" and {len(others) - _MAX_NAMED} more" if len(others) > _MAX_NAMED else ""
        _log.warning(
            "warning: left out, since they are not named like images that we read: %s%s",
            named,
            more,
        )
    return [one for one in files if one.suffix.lower() in suffixes]


def _below(folder: Path, skip: set[Path]) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not path.is_symlink() and path.resolve() not in skip:
            yield from _below(path, skip)


class Run(Generic[_Image]):
    """The progress of a call for each of many images."""

    def __init__(self, images: list[_Image], progress: bool) -> None:
        self.images = images
        self.no_server: Error | None = None
        """Once set, it is every later image's outcome, so that they do not each wait in turn."""
        self.bar = progress_bar(progress)
        self._task = self.bar.add_task("Detecting", total=len(images))

    def record(self, image: _Image, outcome: Result | Error) -> None:
        self.bar.advance(self._task)
        if isinstance(outcome, Error) and outcome.code is grpc.StatusCode.UNAVAILABLE:
            self.no_server = outcome


class FolderRun(Run[Path]):
    """A run that keeps what has become of each image."""

    def __init__(
        self,
        images: list[Path],
        model: Model,
        progress: bool,
        coco: File | None,
        annotations: File | None,
    ) -> None:
        self._coco = coco_results(coco, annotations, list(map(Page, images)), model)
        self._outcomes: dict[Path, Result | Error] = {}
        super().__init__(images, progress)

    def record(self, image: Path, outcome: Result | Error) -> None:
        self._outcomes[image] = outcome
        super().record(image, outcome)

    def finish(self) -> dict[Path, Result | Error]:
        outcomes = {image: self._outcomes[image] for image in self.images}
        if self._coco:
            for image, outcome in outcomes.items():
                self._coco.add(Page(image), outcome)
            self._coco.write()
        return outcomes


def outcomes_in_order(
    run: Run[_Image], detect: Callable[[_Image], Result], concurrency: int
) -> Generator[tuple[_Image, Result | Error], None, None]:
    """Detects several images at a time, and yields each once it and those before it are done."""

    def call(image: _Image) -> tuple[_Image, Result | Error]:
        try:
            outcome: Result | Error = run.no_server or detect(image)
        except Error as error:
            outcome = error
        run.record(image, outcome)
        return image, outcome

    with run.bar, ThreadPoolExecutor(max(1, concurrency)) as callers:
        yield from callers.map(call, run.images)
