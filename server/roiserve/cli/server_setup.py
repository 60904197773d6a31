"""What each process of a server sets up for itself: its log, its event loop and its tracing."""

import gc
import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

from roiserve.core.errors import RoiserveError
from roiserve.system.allocator import HeapTrimmer
from roiserve.system.logs import NonBlockingHandler, set_up_logging

if TYPE_CHECKING:
    from roiserve.service.service import Service
    from roiserve.service.tracing import Tracer

_log = logging.getLogger(__name__)
_TRACING_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


def start_logging(as_json: bool, logs_requests: bool) -> None:
    set_up_logging(as_json, NonBlockingHandler())
    logging.captureWarnings(True)
    if logs_requests:
        logging.getLogger("roiserve.requests").setLevel(logging.DEBUG)


def run_and_exit(serve: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    import uvloop

    gc.freeze()  # or each full collection would stop to walk all that has been imported
    status = 1
    try:
        uvloop.new_event_loop().run_until_complete(serve())
        status = 0
    except RoiserveError as error:
        _log.error("error: %s", error)
    except Exception:
        _log.exception("The server failed")
    for handler in logging.getLogger().handlers:
        handler.flush()
    os._exit(status)  # an ordinary exit would wait for a stuck engine, or a download


@contextmanager
def process_hooks(service: "Service") -> Iterator[None]:
    """Gives a service its process's tracer, and has it relieve the heap in a flood."""
    uploads, relief = service.uploads, HeapTrimmer()
    uploads.on_tick.append(lambda: relief.update(uploads.is_flooded))
    if tracer := _tracer():
        service.observers.append(tracer.observe)
    with closing(tracer) if tracer else nullcontext():
        yield


def _tracer() -> "Tracer | None":
    """A tracer, if the standard variables ask for one. A fault costs the traces, and no more."""
    is_configured = any(map(os.environ.get, _TRACING_VARIABLES))
    if not is_configured or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from roiserve.service.tracing import Tracer

        return Tracer()
    except ImportError:
        _log.warning("warning: no traces are sent. They need `pip install 'roiserve[otel]'`.")
    except Exception as error:
        _log.warning("warning: no traces are sent. Check the OTEL_ variables: %s", error)
    return None
