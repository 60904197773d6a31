"""`roiserve serve`"""

import inspect
import logging
import os
import re
import shlex
import shutil
import signal
import sys
import threading
from contextlib import nullcontext, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roiserve.cli.process_setup import tune_process
from roiserve.cli.server_setup import process_hooks, run_and_exit, start_logging
from roiserve.settings import LogFormat, Settings
from roiserve.system.logs import json_line
from roiserve.system.subprocesses import child_command
from roiserve_common.protocol import DEFAULT_SERVER

if TYPE_CHECKING:
    from roiserve.app import Addresses
    from roiserve.scheduler.interface import Scheduler

_log = logging.getLogger(__name__)


def serve(**flags: Any) -> None:
    """Serve models over gRPC, and over HTTP if asked.

    Each flag is also a variable: --max-queue is ROISERVE_MAX_QUEUE.
    """
    # Importing takes seconds, and there is nothing yet to reload or to finish.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    settings = Settings(**flags)
    _reopen_closed_stdio()
    as_json = settings.log_format is LogFormat.JSON
    logs_requests = as_json if settings.log_requests is None else settings.log_requests
    start_logging(as_json, logs_requests)
    _log.info("Starting roiserve %s", version("roiserve"))
    from prometheus_client import disable_created_metrics

    from roiserve.api.connections import raise_file_limit
    from roiserve.app import App, load_port_settings

    raise_file_limit()
    tune_process()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    port_settings = load_port_settings(settings)
    front_end = child_command("roiserve.cli.front_end", str(int(as_json)), str(int(logs_requests)))
    app = App.from_settings(settings, front_end)

    async def run() -> None:
        with nullcontext() if app.front_ends else process_hooks(app.service):
            await app.serve(
                settings, port_settings, partial(_announce_ready, settings, app.scheduler)
            )

    run_and_exit(run)


# Typer takes the command's flags from these.
serve.__signature__ = inspect.signature(Settings)  # type: ignore[attr-defined]
serve.__annotations__ = Settings.__annotations__


def _reopen_closed_stdio() -> None:
    """Opens /dev/null for any that is closed, or else a caller's socket would get its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _announce_ready(settings: Settings, scheduler: "Scheduler", addresses: "Addresses") -> None:
    lines = [f"Ready on {addresses.grpc}, with metrics at {addresses.metrics}"]
    if addresses.http:
        lines.append(f"The page and the HTTP API are at {_local_address(addresses.http)}")
    if settings.log_format is LogFormat.JSON:
        lines = [json_line(line) for line in lines]
    elif not (settings.tls_cert or settings.token_file):  # or the command would need more flags
        command = _example_command(_local_address(addresses.grpc), scheduler)
        lines.append(f"In another terminal, try:\n\n    {command}\n")
    threading.Thread(target=_print_if_possible, args=lines, daemon=True).start()


def _local_address(address: str) -> str:
    """The address at which a caller on this machine finds a port that listens on every address."""
    return re.sub(r"(?<![\w.])(0\.0\.0\.0|\[::\]):", "localhost:", address)


def _print_if_possible(*lines: str) -> None:
    """Standard output may be closed, or full and unread. Neither is a reason not to serve."""
    with suppress(OSError):
        print(*lines, sep="\n", flush=True)


def _example_command(address: str, scheduler: "Scheduler") -> str:
    """A `detect` command that works when pasted, even where the environment is not active."""
    program = Path(sys.argv[0]).absolute()
    words = ["roiserve" if shutil.which("roiserve") == str(program) else str(program)]
    if program.name == "__main__.py":
        words = [sys.executable, "-m", "roiserve"]
    words += ["detect", "photo.jpg", "--draw", "out/"]
    if not scheduler.default_model:
        words += ["--model", next(iter(scheduler.model_names), "NAME")]
    if address.replace("127.0.0.1", "localhost") != DEFAULT_SERVER:
        words += ["--server", address]
    return shlex.join(words)
