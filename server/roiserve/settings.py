"""The server's settings. Each field is a flag of `roiserve serve`, and a variable."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_DAY = 86_400


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


class EngineName(StrEnum):
    AUTO = "auto"
    TORCH = "torch"
    ONNXRUNTIME = "onnxruntime"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def _option(name: str, help: str, **rules: Any) -> Any:
    """A flag, and its variable."""
    return Option(f"--{name}", envvar=_variable(name), help=help, **rules)


def _switch(name: str, help: str) -> Any:
    """A flag that can also be turned off."""
    return Option(f"--{name}/--no-{name}", envvar=_variable(name), help=help)


def _variable(name: str) -> str:
    return f"ROISERVE_{name.upper().replace('-', '_')}"


EngineOption = Annotated[
    EngineName,
    Option(envvar="ROISERVE_ENGINE", help="auto is the faster for the model and hardware."),
]
PrecisionOption = Annotated[
    Precision,
    Option(
        envvar="ROISERVE_PRECISION",
        help="auto is fp16 on CUDA, bf16 on a CPU that is fast at it, or else int8 if calibrated.",
    ),
]


@dataclass(frozen=True)
class Settings:
    """What to serve, where, and within which limits. docs/serving.md describes each."""

    models: Annotated[
        list[str] | None,
        Argument(
            envvar="ROISERVE_MODELS",
            help="Built-in names, model folders, or NAME=PATH. By default, rfcn-voc.",
        ),
    ] = None
    model_dir: Annotated[
        Path | None, _option("model-dir", "Also serve each subfolder, as they come and go.")
    ] = None
    host: Annotated[str, _option("host", "0.0.0.0 lets other machines connect.")] = "127.0.0.1"
    port: Annotated[int, _option("port", "For gRPC. 0 picks a free one.", min=0, max=65535)] = 50051
    http_port: Annotated[
        int | None,
        _option("http-port", "For the HTTP API and the page. Off unless given.", min=0, max=65535),
    ] = None
    metrics_port: Annotated[
        int, _option("metrics-port", "For /metrics, /livez and /readyz.", min=0, max=65535)
    ] = 9464
    device: Annotated[str, _option("device", "auto, cpu, cuda, cuda:N, or cuda:0,cuda:1.")] = "auto"
    engine: EngineOption = EngineName.AUTO
    precision: PrecisionOption = Precision.AUTO
    max_batch_size: Annotated[
        int | None, _option("max-batch-size", "By default 16 on CUDA, 4 on a CPU.", min=1)
    ] = None
    front_ends: Annotated[
        int | None,
        _option(
            "front-ends",
            "Processes for the protocols and decoding. By default none on a CPU, and on a GPU one "
            "for every two cores, up to 8.",
            min=0,
            max=64,
        ),
    ] = None
    max_queue: Annotated[int, _option("max-queue", "Requests, for each model.", min=1)] = 256
    max_queue_mib: Annotated[
        int | None,
        _option("max-queue-mib", "Their bytes and pixels. By default up to 1024.", min=16),
    ] = None
    max_gpu_mib: Annotated[
        int | None, _option("max-gpu-mib", "The most memory for tensors, on each GPU.", min=1)
    ] = None
    cuda_graphs: Annotated[
        bool | None, _switch("cuda-graphs", "Replay CUDA graphs. By default, if they are faster.")
    ] = None
    cuda_fusion: Annotated[
        bool | None, _switch("cuda-fusion", "Fuse the convolutions. By default, if that is faster.")
    ] = None
    cuda_jpeg: Annotated[bool, _option("cuda-jpeg", "Decode ordinary JPEGs with nvJPEG.")] = False
    watch: Annotated[bool, _option("watch", "Follow changes to the folders without SIGHUP.")] = (
        False
    )
    stuck_after: Annotated[
        float, _option("stuck-after", "Seconds of one batch that end the server.", min=0.1)
    ] = 120
    drain_delay: Annotated[
        float, _option("drain-delay", "Seconds from failing health to refusing calls.", min=0)
    ] = 1
    max_connection_age: Annotated[
        float, _option("max-connection-age", "In seconds. 0 means none.", min=0, max=7 * _DAY)
    ] = 300
    tls_cert: Annotated[Path | None, _option("tls-cert", "A PEM certificate chain.")] = None
    tls_key: Annotated[Path | None, _option("tls-key", "Its PEM key.")] = None
    tls_client_ca: Annotated[
        Path | None, _option("tls-client-ca", "Callers need a certificate that this signed.")
    ] = None
    token_file: Annotated[
        Path | None, _option("token-file", "Callers need one of these bearer tokens, one a line.")
    ] = None
    log_format: Annotated[LogFormat, _option("log-format", "Of standard error.")] = LogFormat.TEXT
    log_requests: Annotated[
        bool | None,
        Option(envvar="ROISERVE_LOG_REQUESTS", help="A line an image. By default, only in JSON."),
    ] = None
