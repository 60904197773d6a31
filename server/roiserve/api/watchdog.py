"""Finds a port that has stopped taking connections, by connecting to it as a caller would."""

import asyncio
import errno
import logging
from contextlib import closing
from urllib.parse import urlsplit

from roiserve.core.health import Health
from roiserve.scheduler.watchdog import Watchdog

_log = logging.getLogger(__name__)
_INTERVAL_SECONDS = 5.0
_STUCK_SECONDS = 60.0  # longer than it takes to replace a front end that hangs
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def watch_port(address: str, health: Health) -> None:
    """Marks a port as stuck for as long as it leaves a new connection waiting, after a minute.

    `address` is one that `OpenPorts` gave. A port that has never answered is not judged, since a
    firewall may hide it.
    """
    url = urlsplit(address if "//" in address else f"//{address}")
    host = _LOOPBACK_FOR.get(url.hostname or "", url.hostname)
    watchdog = Watchdog(_STUCK_SECONDS)
    await _probe(host, url.port)
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        try:
            await watchdog.watch(_probe(host, url.port))
        except TimeoutError:
            _log.error("%s has stopped taking connections", address)
            health.set_stuck(address, True)
            await _probe(host, url.port)
            health.set_stuck(address, False)


async def _probe(host: str | None, port: int | None) -> None:
    """Connects and hangs up. Whatever its protocol, a port that accepts then hangs up too."""
    while True:
        try:
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                writer.write_eof()
                await reader.read()
            return
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                return  # a reset is an answer, and a refusal means that a front end is restarting
        await asyncio.sleep(_INTERVAL_SECONDS)
