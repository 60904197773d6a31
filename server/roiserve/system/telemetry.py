"""The switches that keep our dependencies from reporting to their makers."""

import os
import sys

_SWITCHES = (
    "ORT_DISABLE_TELEMETRY",  # ONNX Runtime stores a device id and starts an uploader as it loads
    "HF_HUB_DISABLE_TELEMETRY",  # the hub's client and its Xet downloader describe the machine
)


def turn_off_telemetry() -> None:
    """Holds for this process and its children. Each library reads its switch once, as it loads."""
    os.environ.update(dict.fromkeys(_SWITCHES, "1"))
    # A program that uses us as a library may have loaded them first.
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        vars(hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True
