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
    """Serves a listening socket until it is closed. A full port evicts its idlest connection."""

    def __init__(
        self,
        server_socket: socket.socket,
        tls: ssl.SSLContext | None,
        new_protocol: Callable[[socket.socket, IdleConnections], HttpProtocol],
    ) -> None:
        self._socket, self._tls, self._new_protocol = server_socket, tls, new_protocol
        self._loop = asyncio.get_running_loop()
        self._idle, self._slots = IdleConnections(), asyncio.Semaphore(max_connections())
        self._connection_tasks: set[asyncio.Task[None]] = set()
        # Connections inherit this.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        server_socket.setblocking(False)
        self._own_tasks = [asyncio.create_task(self._accept()), asyncio.create_task(self._tick())]

    async def close(self) -> None:
        """Stops accepting. The open connections stay."""
        for task in self._own_tasks:
            task.cancel()
        await asyncio.wait(self._own_tasks)
        self._socket.close()

    async def _accept(self) -> None:
        # The loop's `sock_accept` is not used: if cancelled, it can leave a connection open.
        while True:
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                await self._wait_for_caller()
            except OSError:  # the process is out of files or memory, which may pass
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await self._admit(connection)

    async def _wait_for_caller(self) -> None:
        has_caller = asyncio.Event()
        self._loop.add_reader(self._socket.fileno(), has_caller.set)
        try:
            await has_caller.wait()
        finally:
            self._loop.remove_reader(self._socket.fileno())

    async def _admit(self, connection: socket.socket) -> None:
        """Starts to serve a connection once it has a slot, or else closes it."""
        if self._slots.locked() and not self._idle.evict_oldest():
            connection.close()
            await asyncio.sleep(0)  # or a flood would keep the loop here
            return
        try:
            await self._slots.acquire()
        except asyncio.CancelledError:
            connection.close()
            raise
        connection.setblocking(False)
        self._idle.add(connection, connections.FIRST_REQUEST_TICKS)
        self._connection_tasks.add(task := asyncio.create_task(self._serve(connection)))
        task.add_done_callback(self._connection_tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        protocol = self._new_protocol(connection, self._idle)
        try:
            with suppress(OSError):  # the caller has left, or its handshake has failed
                await self._loop.connect_accepted_socket(
                    lambda: protocol, connection, ssl=self._tls
                )
                await protocol.closed.wait()
        finally:
            self._idle.discard(connection)
            self._slots.release()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(connections.TICK_SECONDS)
            self._idle.tick()
