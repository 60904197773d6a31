"""Opens a service's gRPC and HTTP ports together, and drains them together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from roiserve.api.grpc.server import GrpcPort
from roiserve.api.http.server import HttpPort
from roiserve.api.ports import PortSettings, listen
from roiserve.service.service import Service

OpenPorts = Callable[[], Awaitable[dict[str, str]]]
"""Starts to take calls. It returns the address of "grpc", and of any "http"."""


@asynccontextmanager
async def serve_api(service: Service, settings: PortSettings) -> AsyncIterator[OpenPorts]:
    """Yields what opens the ports. Leaving drains them.

    It raises at once if a port is in use, so that nobody waits for the models to find that out.
    """
    if not settings.uses_reuseport:
        for number, flag in ((settings.http_port, "--http-port"), (settings.port, "--port")):
            if number:
                listen(settings.host, number, flag).close()
    ports: dict[str, GrpcPort | HttpPort] = {}
    if settings.http_port is not None:  # first, since it listens without a pause
        ports["http"] = HttpPort(service, settings, settings.http_port)
    ports["grpc"] = GrpcPort(service, settings)

    async def open_ports() -> dict[str, str]:
        return {name: await port.open() for name, port in ports.items()}

    try:
        yield open_ports
    finally:
        # A port stops taking calls, and closes once its open ones have ended, or are aborted.
        all_closed = asyncio.gather(*(port.close() for port in ports.values()))
        await service.drain(all_closed)
        for port in ports.values():
            await port.abort()
        await all_closed
