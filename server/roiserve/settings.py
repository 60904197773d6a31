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


_MODELS, _NETWORK, _LOAD = "Models", "Network", "Load"
_GPU, _SECURITY, _LOG = "On a GPU", "Security", "The log"
RUNTIME_PANEL = "How the model runs"
"""The title of a group of flags in the help, as are those above."""


def _option(group: str, name: str, help: str, **rules: Any) -> Any:
    """A flag, and its variable."""
    variable = f"ROISERVE_{name.partition('/')[0].upper().replace('-', '_')}"
    return Option(
        f"--{name}", envvar=variable, show_envvar=False, help=help, rich_help_panel=group, **rules
    )


def _switch(group: str, name: str, help: str) -> Any:
    """A flag that can also be turned off."""
    return _option(group, f"{name}/--no-{name}", help)


def _port(name: str, help: str) -> Any:
    return _option(_NETWORK, name, help, min=0, max=65535)


def _seconds(group: str, name: str, help: str, **rules: Any) -> Any:
    return _option(group, name, help, metavar="SECONDS", **rules)


EngineOption = Annotated[
    EngineName,
    _option(RUNTIME_PANEL, "engine", "By default the faster for the model and hardware."),
]
PrecisionOption = Annotated[
    Precision,
    _option(
        RUNTIME_PANEL,
        "precision",
        "By default fp16 on CUDA. On a CPU fp32, or the fastest that a calibration allows.",
    ),
]


@dataclass(frozen=True)
class Settings:
    """What to serve, where, and within which limits. docs/serving.md describes each."""

    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL",
            envvar="ROISERVE_MODELS",
            help="A built-in name, a model folder, or NAME=PATH. The first answers requests that "
            "name none. By default rfcn-voc, unless there is a --model-dir.",
        ),
    ] = None
    model_dir: Annotated[
        Path | None, _option(_MODELS, "model-dir", "Also serve each subfolder.", metavar="DIR")
    ] = None
    watch: Annotated[bool, _option(_MODELS, "watch", "Follow changes without SIGHUP.")] = False

    host: Annotated[
        str, _option(_NETWORK, "host", "0.0.0.0 is every address.", metavar="ADDRESS")
    ] = "127.0.0.1"
    port: Annotated[int, _port("port", "For gRPC. 0 is any free one.")] = 50051
    http_port: Annotated[int | None, _port("http-port", "Turn on the HTTP API and the page.")] = (
        None
    )
    metrics_port: Annotated[int, _port("metrics-port", "For metrics and probes.")] = 9464
    drain_delay: Annotated[
        float, _seconds(_NETWORK, "drain-delay", "From failing health to refusing calls.", min=0)
    ] = 1
    max_connection_age: Annotated[
        float,
        _seconds(
            _NETWORK,
            "max-connection-age",
            "Until callers reconnect, or 0 for never.",
            min=0,
            max=7 * _DAY,
        ),
    ] = 300

    device: Annotated[
        str, _option(RUNTIME_PANEL, "device", "cpu, cuda, or cuda:0,cuda:1.", metavar="NAME")
    ] = "auto"
    engine: EngineOption = EngineName.AUTO
    precision: PrecisionOption = Precision.AUTO
    stuck_after: Annotated[
        float, _seconds(RUNTIME_PANEL, "stuck-after", "A batch this long ends the server.", min=0.1)
    ] = 120

    max_batch_size: Annotated[
        int | None,
        _option(_LOAD, "max-batch-size", "By default up to 16 on CUDA, and 4 on a CPU.", min=1),
    ] = None
    max_queue: Annotated[int, _option(_LOAD, "max-queue", "Requests for each model.", min=1)] = 256
    max_queue_mib: Annotated[
        int | None,
        _option(_LOAD, "max-queue-mib", "Their bytes and pixels. By default up to 1024.", min=16),
    ] = None
    front_ends: Annotated[
        int | None,
        _option(
            _LOAD,
            "front-ends",
            "Processes for the protocols and decoding. By default none on a CPU, and on a GPU one "
            "for every two cores, from 2 to 8.",
            min=0,
            max=64,
        ),
    ] = None

    max_gpu_mib: Annotated[
        int | None, _option(_GPU, "max-gpu-mib", "The most memory for tensors on each.", min=1)
    ] = None
    cuda_graphs: Annotated[
        bool | None, _switch(_GPU, "cuda-graphs", "Replay CUDA graphs. By default if faster.")
    ] = None
    cuda_fusion: Annotated[
        bool | None, _switch(_GPU, "cuda-fusion", "Fuse the convolutions. By default if faster.")
    ] = None
    cuda_jpeg: Annotated[bool, _option(_GPU, "cuda-jpeg", "Decode JPEGs with nvJPEG.")] = False

    tls_cert: Annotated[Path | None, _option(_SECURITY, "tls-cert", "A PEM certificate chain.")] = (
        None
    )
    tls_key: Annotated[Path | None, _option(_SECURITY, "tls-key", "Its PEM key.")] = None
    tls_client_ca: Annotated[
        Path | None, _option(_SECURITY, "tls-client-ca", "Callers need a certificate from this CA.")
    ] = None
    token_file: Annotated[
        Path | None, _option(_SECURITY, "token-file", "Callers need one of these bearer tokens.")
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        _option(
            _SECURITY, "allow-origin", "A site whose pages may call. Repeatable.", metavar="URL"
        ),
    ] = None

    log_format: Annotated[
        LogFormat, _option(_LOG, "log-format", "JSON has an object on each line.")
    ] = LogFormat.TEXT
    log_requests: Annotated[
        bool | None,
        _switch(_LOG, "log-requests", "A line for each image. By default only in JSON."),
    ] = None
