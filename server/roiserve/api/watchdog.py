"""Finds a port that has stopped taking connections, by connecting to it as a caller would."""

import asyncio
import errno
from contextlib import closing
from urllib.parse import urlsplit

from roiserve.core.errors import DeviceFailure
from roiserve.core.health import Health

_TICK_SECONDS = 5.0
_STUCK_TICKS = 12  # longer than it takes to replace a front end that hangs
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def watch_port(address: str, health: Health) -> None:
    """Fails `health` once a port that has answered leaves a new connection waiting for a minute.

    `address` is one that `Port.open` gave. If a firewall hides the port, it is never judged.
    """
    url = urlsplit(address if "//" in address else f"//{address}")
    host = _LOOPBACK_FOR.get(url.hostname or "", url.hostname)
    await _knock(host, url.port)
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        if not await _answers_in_time(host, url.port):
            seconds = _STUCK_TICKS * _TICK_SECONDS
            health.fail(DeviceFailure(f"{address} has taken no new connection for {seconds:g} s"))
            return


async def _answers_in_time(host: str | None, port: int | None) -> bool:
    """Counts ticks and not seconds, so that a pause of the whole server does not count."""
    knock = asyncio.create_task(_knock(host, port))
    try:
        for _ in range(_STUCK_TICKS):
            await asyncio.wait([knock], timeout=_TICK_SECONDS)
            if knock.done():
                return True
        return False
    finally:
        knock.cancel()


async def _knock(host: str | None, port: int | None) -> None:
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
        await asyncio.sleep(_TICK_SECONDS)
