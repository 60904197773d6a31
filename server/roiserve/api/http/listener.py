"""Accepts the HTTP port's connections.

The event loop's own server accepts without limit, and hides a connection until TLS is set up.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from roiserve.api import connections
from roiserve.api.connections import IdleConnections, max_connections
from roiserve.api.http.protocol import HttpProtocol

_RETRY_SECONDS = 0.1


class Listener:
    """Serves a listening socket until it is closed. When the port is full, the idlest gives way."""

    def __init__(
        self,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        new_protocol: Callable[[socket.socket, IdleConnections], HttpProtocol],
    ) -> None:
        self._socket, self._tls, self._new_protocol = listening, tls, new_protocol
        self._loop = asyncio.get_running_loop()
        self._waiting, self._places = IdleConnections(), asyncio.Semaphore(max_connections())
        self._serving: set[asyncio.Task[None]] = set()
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
        listening.setblocking(False)
        self._own_tasks = [asyncio.create_task(one) for one in (self._accept(), self._tick())]

    async def close(self) -> None:
        """Stops accepting. The open connections stay."""
        for task in self._own_tasks:
            task.cancel()
        await asyncio.wait(self._own_tasks)
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._socket)
            except OSError:  # the process is out of files or memory, which may pass
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if self._places.locked() and not self._waiting.make_room():
                connection.close()
                await asyncio.sleep(0)  # or a flood would keep the loop here
            else:
                await self._places.acquire()
                self._waiting.add(connection, connections.FIRST_REQUEST_TICKS)
                self._serving.add(task := asyncio.create_task(self._serve(connection)))
                task.add_done_callback(self._serving.discard)

    async def _serve(self, connection: socket.socket) -> None:
        protocol = self._new_protocol(connection, self._waiting)
        try:
            with suppress(OSError):  # the caller has left, or its handshake has failed
                await self._loop.connect_accepted_socket(
                    lambda: protocol, connection, ssl=self._tls
                )
                await protocol.closed.wait()
        finally:
            self._waiting.discard(connection)
            self._places.release()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(connections.TICK_SECONDS)
            self._waiting.tick()
