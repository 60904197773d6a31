"""The work of `detect_folder`, which the blocking and the asyncio client share."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from roiserve_client._coco import coco_results
from roiserve_client._pages import Page
from roiserve_client.results import Model, Result
from roiserve_common.credentials import File
from roiserve_common.errors import Error
from roiserve_common.progress import progress_bar


class FolderRun:
    """A call for each of many images: its progress, and what has become of each."""

    def __init__(
        self,
        images: list[Path],
        model: Model,
        progress: bool,
        coco: File | None,
        annotations: File | None,
    ) -> None:
        self._images = images
        self._coco = coco_results(coco, annotations, list(map(Page, images)), model)
        self._outcomes: dict[Path, Result | Error] = {}
        self.no_server: Error | None = None
        """Once set, it is every later image's outcome, so that they do not each wait in turn."""
        self.bar = progress_bar(progress)
        self._task = self.bar.add_task("Detecting", total=len(images))

    def detect_all(self, detect: Callable[[Path], Result], concurrency: int) -> None:
        def call(image: Path) -> None:
            try:
                self.record(image, self.no_server or detect(image))
            except Error as error:
                self.record(image, error)

        with self.bar, ThreadPoolExecutor(max(1, concurrency)) as callers:
            list(callers.map(call, self._images))

    def record(self, image: Path, outcome: Result | Error) -> None:
        self._outcomes[image] = outcome
        self.bar.advance(self._task)
        if isinstance(outcome, Error) and outcome.code is grpc.StatusCode.UNAVAILABLE:
            self.no_server = outcome

    def finish(self) -> dict[Path, Result | Error]:
        outcomes = {image: self._outcomes[image] for image in self._images}
        if self._coco:
            for image, outcome in outcomes.items():
                self._coco.add(Page(image), outcome)
            self._coco.write()
        return outcomes
