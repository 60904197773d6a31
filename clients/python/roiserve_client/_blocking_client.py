"""The blocking calls that do not depend on how an image reaches its model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from typing_extensions import Self, Unpack

from roiserve_client._folders import FolderRun
from roiserve_client._images import ImageLike, as_pdf
from roiserve_client._options import MinScore, Options
from roiserve_client._requests import Query
from roiserve_client.results import Model, Result, find_model
from roiserve_common.credentials import File
from roiserve_common.errors import Error
from roiserve_common.image_files import find_images


class BlockingClient(ABC):
    """What a client of a server shares with a client of a model in this process."""

    _is_local = False

    def detect(
        self,
        image: ImageLike,
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Finds the objects in one image.

        Args:
            image: A path, a file's bytes, a PIL image, or a uint8 array [height, width, 3].
                A file may be a PDF or a TIFF, which needs `page` if it has several.
            model: A name from `list_models`. Without one, the server's default model answers.
            min_score: Boxes that score less are left out. By default, 0.5. A mapping gives one
                for each label, with "*" for the other classes.
            timeout: Seconds to wait for the answer, retries included. By default, the client's.
            options: `max_boxes`, `labels`, `bgr`, `request_id`, `boxes_only`, `tile`, `page`,
                `bands` and `range`, which `Options` describes.
        """
        query = Query(model, min_score, options)
        if pdf := as_pdf(image):
            served = find_model(model, self.list_models(timeout))
            page = pdf.render_for(query.page, served, options.get("tile"))
            return page.annotate(self._detect_image(query.without_page(), page.image, timeout))
        return self._detect_image(query, image, timeout)

    def detect_folder(
        self,
        folder: File | Iterable[File],
        model: str | None = None,
        min_score: MinScore | None = None,
        timeout: float | None = None,
        *,
        concurrency: int = 16,
        progress: bool = True,
        coco: File | None = None,
        annotations: File | None = None,
        **options: Unpack[Options],
    ) -> dict[Path, Result | Error]:
        """`detect` for every image below a folder, or in a list of files and folders.

        Args:
            concurrency: The most calls at once.
            progress: Whether to show a bar, if standard error is a terminal.
            coco: A file to write COCO results to.
            annotations: A COCO file, whose image and category ids the results will use.
        """
        images = find_images(folder)
        query = Query(model, min_score, options)
        served = find_model(model, self.list_models(timeout))
        run = FolderRun(images, served, progress, coco, annotations)
        run.detect_all(lambda image: self._detect_image(query, image, timeout), concurrency)
        return run.finish()

    @abstractmethod
    def list_models(self, timeout: float | None = None) -> list[Model]: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result: ...
