"""Opens a service's gRPC and HTTP ports together, and drains them together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from roiserve.api.grpc.server import GrpcPort
from roiserve.api.http.server import HttpPort
from roiserve.api.ports import Port, PortSettings
from roiserve.service.service import Service

OpenPorts = Callable[[], Awaitable[dict[str, str]]]
"""Starts to take calls. It returns the address of "grpc", and of any "http"."""


@asynccontextmanager
async def transports(service: Service, settings: PortSettings) -> AsyncIterator[OpenPorts]:
    """Checks the ports, and yields what opens them. Leaving drains them."""
    ports: dict[str, Port] = {}

    async def open_ports() -> dict[str, str]:
        return {name: await one.open() for name, one in ports.items()}

    try:
        if settings.http_port is not None:  # first, since it listens without a pause
            ports["http"] = HttpPort(service, settings, settings.http_port)
        ports["grpc"] = GrpcPort(service, settings)
        yield open_ports
    finally:
        all_closed = asyncio.gather(*(one.close() for one in ports.values()))
        await service.drain(all_closed)
        for one in ports.values():
            await one.abort()
        await all_closed
