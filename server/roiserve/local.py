"""Detection with no server: a client whose calls go straight to a service in this process."""

import asyncio
import os
import threading
from collections.abc import Mapping

from roiserve.api.messages import (
    describe_models,
    read_request,
    to_detect_response,
    to_detect_result,
)
from roiserve.app import App
from roiserve.core.errors import ModelError, NotServingError
from roiserve.core.results import Failure
from roiserve.settings import Precision, Settings
from roiserve_client.local import LocalClient
from roiserve_common.proto import messages

_CLOSED = Failure.from_error(NotServingError("the model has been closed"))
_FORKED = Failure.from_error(
    NotServingError("the model was loaded before a fork; load it in each process")
)


def load_local(model: str, device: str, precision: str) -> LocalClient:
    if precision not in tuple(Precision):
        raise ModelError(f"the precision must be one of {', '.join(Precision)}, not {precision!r}")
    settings = Settings(models=[model], device=device, precision=Precision(precision))
    app = App.from_settings(settings)
    # On a CPU, a warm-up takes far longer than the planning that it spares a few first calls.
    if app.scheduler.devices == ["cpu"]:
        app.scheduler.stop_warming_up()
    return LocalClient(_Backend(app))


class _Backend:
    """Runs an app on an event loop of its own, so it works from any thread, or inside a loop."""

    def __init__(self, app: App) -> None:
        self._app, self._process = app, os.getpid()
        self._loop = asyncio.new_event_loop()
        self._is_closed = False
        self._submit_lock = threading.RLock()  # so that no call is queued behind the closing
        threading.Thread(target=self._run_loop, name="roiserve", daemon=True).start()
        loading = asyncio.run_coroutine_threadsafe(app.scheduler.model_manager.load(), self._loop)
        try:
            loading.result()
        except BaseException:
            loading.cancel()
            self.close()
            raise
        self._models = messages.ListModelsResponse(models=describe_models(app.service))

    def detect(
        self, request: messages.DetectRequest, timeout: float | None, headers: Mapping[str, str]
    ) -> messages.DetectResult:
        if os.getpid() != self._process:  # its threads stayed behind, so it would wait for ever
            return to_detect_result(_FORKED)
        with self._submit_lock:
            if self._is_closed:
                return to_detect_result(_CLOSED)
            detection = self._detect(request, timeout, headers)
            future = asyncio.run_coroutine_threadsafe(detection, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def list_models(self) -> messages.ListModelsResponse:
        return self._models

    def close(self) -> None:
        """Frees the model, once the calls that are under way have ended."""
        with self._submit_lock:
            if not self._is_closed:
                self._is_closed = True
                asyncio.run_coroutine_threadsafe(self._stop(), self._loop)

    async def _detect(
        self, request: messages.DetectRequest, timeout: float | None, headers: Mapping[str, str]
    ) -> messages.DetectResult:
        service = self._app.service
        call = service.open_call(None, headers, timeout)
        return to_detect_result(
            await service.detect(call, read_request(request), to_detect_response)
        )

    async def _stop(self) -> None:
        self._app.scheduler.stop_warming_up()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        self._loop.stop()

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()
        self._app.close()
        del self._app
