"""`roiserve serve`"""

import asyncio
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from roiserve.allocator import keep_freed_memory
from roiserve.cli.options import (
    DEFAULT_SERVER,
    DeviceOption,
    EngineName,
    EngineOption,
    Precision,
    PrecisionOption,
)

if TYPE_CHECKING:
    from roiserve.serving.pipeline import Pipeline


def serve(
    models: Annotated[
        list[str] | None,
        Argument(help="Built-in names or model folders. By default, rfcn-voc."),
    ] = None,
    host: Annotated[
        str, Option(envvar="ROISERVE_HOST", help="0.0.0.0 lets other machines connect.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(envvar="ROISERVE_PORT", min=0, max=65535, help="For gRPC. 0 picks a free one.")
    ] = 50051,
    metrics_port: Annotated[
        int, Option(envvar="ROISERVE_METRICS_PORT", min=0, max=65535, help="For Prometheus.")
    ] = 9464,
    device: DeviceOption = "auto",
    engine: EngineOption = EngineName.AUTO,
    precision: PrecisionOption = Precision.AUTO,
    max_batch_size: Annotated[
        int | None,
        Option(envvar="ROISERVE_MAX_BATCH_SIZE", min=1, help="By default 16 on CUDA, 4 on a CPU."),
    ] = None,
) -> None:
    """Serve models over gRPC. The first one answers requests that name none."""
    from roiserve.engines.choice import open_engine
    from roiserve.serving.pipeline import Pipeline

    keep_freed_memory()
    engines = [open_engine(name, engine, device, precision) for name in models or ["rfcn-voc"]]
    asyncio.run(_serve_until_signal(Pipeline(engines, max_batch_size), host, port, metrics_port))


async def _serve_until_signal(
    pipeline: "Pipeline", host: str, port: int, metrics_port: int
) -> None:
    from roiserve.rpc.server import serving

    async with serving(pipeline, host, port, metrics_port) as addresses:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print(
            f"Ready on {addresses.grpc}, with metrics at {addresses.metrics}\n"
            f"In another terminal, try:\n\n    {_next_command(addresses.grpc)}\n",
            flush=True,
        )
        await stop.wait()


def _next_command(address: str) -> str:
    """One that works when pasted, whether or not the environment is active in that terminal."""
    program = Path(sys.argv[0]).absolute()
    words = ["roiserve" if shutil.which("roiserve") == str(program) else str(program)]
    if program.name == "__main__.py":
        words = [sys.executable, "-m", "roiserve"]
    words += ["detect", "photo.jpg", "--draw", "out/"]
    if address.replace("127.0.0.1", "localhost") != DEFAULT_SERVER:
        words += ["--server", address]
    return shlex.join(words)
