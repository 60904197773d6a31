"""Serves two-stage object detectors. Only `load` and `import_torchvision` are public."""

import warnings
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

from roiserve.system.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from torchvision.models.detection import FasterRCNN, RetinaNet

    from roiserve_client.local import LocalClient

__all__ = ["import_torchvision", "load"]

turn_off_telemetry()  # here, since every process of ours imports this before anything else


def load(
    model: str | PathLike[str], device: str = "auto", precision: str = "auto"
) -> "LocalClient":
    """Loads a model into this process, and returns a client of it that needs no server.

    Its `detect` is `roiserve_client.Client`'s, with the same results and errors. Threads may share
    it, and their calls are batched. `close`, or the end of a `with` block, frees the model.

    Args:
        model: A built-in name, one of torchvision's R-CNN names, or a model folder.
        device: auto, cpu, cuda or cuda:N.
        precision: auto, fp32, fp16, bf16 or int8.
    """
    from roiserve.local import load_local

    return load_local(fspath(model), device, precision)


def import_torchvision(
    model: "FasterRCNN | RetinaNet", out: str | PathLike[str], labels: Sequence[str] | None = None
) -> None:
    """Writes a live torchvision Faster, Mask or Keypoint R-CNN, or a RetinaNet, as a model folder.

    Its anchors, sizes, thresholds and normalisation are read from the object, which stays as it
    was. Anything that is left out gets a `UserWarning`.

    Args:
        model: On any backbone that PyTorch can export. Only ONNX Runtime can serve one that is not
            a feature pyramid on a ResNet, a ResNeXt or MobileNetV3-Large.
        out: A folder that is new or empty.
        labels: Class names in order, with or without the background. By default they are
            numbers.
    """
    from roiserve.convert.importers.rcnn.from_module import import_live_model
    from roiserve.system.files import atomic_folder

    with atomic_folder(Path(out)) as staging:
        left_out = import_live_model(model, labels, staging)
    for warning in left_out:
        warnings.warn(f"In the imported model, {warning}", stacklevel=2)
