"""Detection over many images: its progress, and its outcomes in order."""

from __future__ import annotations

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

import grpc

from roiserve_client._coco import coco_results
from roiserve_client._pages import Page
from roiserve_client.results import Model, Result
from roiserve_common.credentials import File
from roiserve_common.errors import Error
from roiserve_common.progress import progress_bar

_Image = TypeVar("_Image")


class RunProgress(Generic[_Image]):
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


class FolderRun(RunProgress[Path]):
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
    run: RunProgress[_Image], detect: Callable[[_Image], Result], concurrency: int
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
