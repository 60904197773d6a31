"""A predictor, as LitServe takes it. Its worker imports this class by name."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

from litserve import LitAPI
from torch import Tensor

from benchmarks.compare.peers import Predict, Rows, decoded


class Api(LitAPI):  # type: ignore[misc]
    def __init__(self, load: Callable[[Path], Predict], folder: Path, batch_size: int) -> None:
        super().__init__(max_batch_size=batch_size, batch_timeout=0.01 if batch_size > 1 else 0)
        self._load, self._folder = load, folder

    def setup(self, device: str) -> None:
        self._predict = self._load(self._folder)

    def decode_request(self, request: dict[str, str]) -> Tensor:
        return decoded(base64.b64decode(request["image"]))

    def batch(self, images: list[Tensor]) -> list[Tensor]:
        return images

    def predict(self, images: Tensor | list[Tensor]) -> Any:
        return self._predict(images) if isinstance(images, list) else self._predict([images])[0]

    def encode_response(self, rows: Rows) -> dict[str, Rows]:
        return {"rows": rows}
