"""Tells an image's own fault from the server's, since only the first may become a row."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from grpc import StatusCode
from PIL import Image

from roiserve_client._blocking_client import BlockingClient
from roiserve_client._images import ImageLike
from roiserve_client._options import Options
from roiserve_client._patient_client import PatientClient, is_busy
from roiserve_client._requests import Query
from roiserve_client.results import Model, Result, find_model
from roiserve_common.errors import Error

_DOUBTFUL = (StatusCode.INTERNAL, StatusCode.UNKNOWN, StatusCode.RESOURCE_EXHAUSTED)
FAULTS_OF_A_FILE = (StatusCode.INVALID_ARGUMENT, *_DOUBTFUL)
_TRIES = 3
_OUTAGES_BEFORE_QUARANTINE, _CRASHES_IN_QUARANTINE = 2, 2
_BLANK = Image.new("RGB", (64, 64), "grey")
_FOR_THE_BLANK: Options = {"page": None, "bands": (1, 2, 3), "range": (0, 255)}


class VettedClient(BlockingClient):
    """One server's client. An image fails only if it fails again while a blank one passes."""

    def __init__(self, client: BlockingClient) -> None:
        self._client, self._is_local = client, client._is_local
        self.model_version = ""
        """The one that every answer must have."""

    def list_models(self, timeout: float | None = None) -> list[Model]:
        return self._client.list_models(timeout)

    def close(self) -> None:
        self._client.close()

    def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result:
        tries = 0
        while True:
            try:
                # A large image may take any time. Pings tell if its server has vanished.
                result = self._client._detect_image(query, image, math.inf)
            except Error as error:
                if error.code is StatusCode.INVALID_ARGUMENT:  # another model may lack a label
                    model = find_model(query.model, self.list_models())
                    self._require_version(model.name, model.version)
                if error.code not in _DOUBTFUL or is_busy(error):
                    raise
                self._require_health(query)
                if (tries := tries + 1) == _TRIES:
                    raise
            else:
                self._require_version(result.model, result.model_version)
                return result

    def _require_health(self, query: Query) -> None:
        try:
            result = self._client._detect_image(_query_for_blank(query), _BLANK, math.inf)
        except Error as error:
            if is_busy(error) or error.code not in FAULTS_OF_A_FILE:
                raise
            cause = f"the model fails even on a blank image: {error}"
            raise Error(StatusCode.UNAVAILABLE, cause) from None
        self._require_version(result.model, result.model_version)

    def _require_version(self, model: str, version: str) -> None:
        if version != self.model_version:
            raise Error(
                StatusCode.FAILED_PRECONDITION,
                f"a server has version {version} of {model}, and this job has "
                f"{self.model_version}. Serve that one to resume, or give --out a new folder",
            )


class CrashesTheServer(Exception):
    """An image during which a server went away repeatedly, though a blank one had just passed."""


class QuarantineClient(PatientClient):
    """Waits for servers, but does not let one image crash them for ever.

    A crash cuts off every call, so it does not show which image was at fault. The images that met
    several outages are therefore sent one at a time, each once a blank one has passed.
    """

    def __init__(self, clients: Sequence[VettedClient]) -> None:
        super().__init__(clients)
        self._quarantine = threading.Lock()

    def _detect_image(self, query: Query, image: ImageLike, timeout: float | None) -> Result:
        outages = 0

        def send(client: BlockingClient) -> Result:
            nonlocal outages
            try:
                return client._detect_image(query, image, timeout)
            except Error as error:
                outages += error.code is StatusCode.UNAVAILABLE
                if outages == _OUTAGES_BEFORE_QUARANTINE + _CRASHES_IN_QUARANTINE:
                    raise CrashesTheServer("the server goes away whenever it is sent") from None
                raise

        def attempt(client: BlockingClient) -> Result:
            if outages < _OUTAGES_BEFORE_QUARANTINE:
                return send(client)
            with self._quarantine:
                client._detect_image(_query_for_blank(query), _BLANK, timeout)
                return send(client)

        return self._call(attempt)


def _query_for_blank(query: Query) -> Query:
    return Query(query.model, None, _FOR_THE_BLANK)


def require_valid(client: BlockingClient, settings: Mapping[str, Any]) -> None:
    """Refuses options that would fail every file, such as a label that the model lacks."""
    client.detect(_BLANK, **{**settings, **_FOR_THE_BLANK})
