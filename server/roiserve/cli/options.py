"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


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


DeviceOption = Annotated[str, Option(envvar="ROISERVE_DEVICE", help="auto, cpu, cuda or cuda:N.")]
OutOption = Annotated[
    Path, Option(metavar="DIR", file_okay=False, help="The model folder to write.")
]
EngineOption = Annotated[
    EngineName,
    Option(envvar="ROISERVE_ENGINE", help="auto is the faster for the model and hardware."),
]
PrecisionOption = Annotated[
    Precision,
    Option(
        envvar="ROISERVE_PRECISION",
        help="auto is fp16 on CUDA, bf16 on a CPU that has it, or else int8 if calibrated.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
TokenOption = Annotated[
    Path | None, Option(envvar="ROISERVE_TOKEN_FILE", help="Its first token is sent.")
]
CaOption = Annotated[
    Path | None, Option(envvar="ROISERVE_CA_FILE", help="Use TLS, and trust these certificates.")
]
CertOption = Annotated[
    Path | None, Option(envvar="ROISERVE_CERT_FILE", help="This client's, for mutual TLS.")
]
KeyOption = Annotated[
    Path | None, Option(envvar="ROISERVE_KEY_FILE", help="That certificate's key.")
]
