"""A predictor, as LitServe takes it. Its worker imports this class by name."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from litserve import LitAPI
from starlette.requests import Request
from starlette.responses import Response
from torch import Tensor

from benchmarks.compare.models import Arrays, Predict, decode
from roiserve.system.allocator import keep_freed_memory


class Api(LitAPI):  # type: ignore[misc]
    """It takes one image at a time, since a batch's padding is slower and changes the answers."""

    def __init__(self, load: Callable[[Path], Predict], folder: Path) -> None:
        super().__init__()
        self._load, self._folder = load, folder

    def setup(self, device: str) -> None:
        keep_freed_memory()
        self._predict = self._load(self._folder)

    def decode_request(self, request: Request) -> Tensor:
        form: Any = request
        return decode(form["image"].file.read())

    def predict(self, image: Tensor) -> Arrays:
        return self._predict(image)

    def encode_response(self, arrays: Arrays) -> Response:
        return Response(pickle.dumps(arrays), media_type="application/octet-stream")
