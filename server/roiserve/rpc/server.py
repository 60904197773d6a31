"""The listening ports: gRPC with health and reflection, and Prometheus's."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, start_http_server

from roiserve.errors import RoiserveError
from roiserve.rpc.detection import DetectionService
from roiserve.serving.admission import MAX_IMAGE_BYTES
from roiserve.serving.pipeline import Pipeline
from roiserve_client._proto import SERVICE

_DRAIN_SECONDS = 30
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_IMAGE_BYTES + (1 << 16)),
    ("grpc.so_reuseport", 0),  # otherwise a second server would quietly share the port
)


class Addresses(NamedTuple):
    grpc: str
    metrics: str


@asynccontextmanager
async def serving(
    pipeline: Pipeline, host: str, port: int, metrics_port: int
) -> AsyncIterator[Addresses]:
    """Warms up, then serves until the block ends and the calls in flight finish.

    A port of 0 means any free one.
    """
    host = host.strip("[]")
    url_host = f"[{host}]" if ":" in host else host
    server = grpc.aio.server(handlers=[DetectionService(pipeline).handler()], options=_OPTIONS)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    services = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)

    with _serving_metrics(pipeline.metrics.registry, host, metrics_port) as metrics_port:
        async with pipeline:
            try:
                port = server.add_insecure_port(f"{url_host}:{port}")
            except RuntimeError:
                raise RoiserveError(
                    f"cannot listen on {url_host}:{port}. If it is in use, pass another --port."
                ) from None
            await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
            await server.start()
            try:
                yield Addresses(f"{url_host}:{port}", f"http://{url_host}:{metrics_port}/metrics")
            finally:
                await health_service.enter_graceful_shutdown()
                await server.stop(_DRAIN_SECONDS)


@contextmanager
def _serving_metrics(registry: CollectorRegistry, host: str, port: int) -> Iterator[int]:
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise RoiserveError(
            f"cannot serve metrics on {host}:{port} ({error.strerror}). "
            f"Check --host, or pass another --metrics-port."
        ) from None
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
