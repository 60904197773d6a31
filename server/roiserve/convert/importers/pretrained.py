"""torchvision's COCO models by name, which are downloaded, imported and cached on first use."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from roiserve.core.errors import ModelError, RoiserveError, quoted
from roiserve.spec import NEWEST_FORMAT_VERSION
from roiserve.store.folder import SPEC_FILE
from roiserve.system.files import atomic_folder, cache_folder
from roiserve.system.subprocesses import child_command

if TYPE_CHECKING:
    from torchvision.models.detection import FasterRCNN, RetinaNet

_log = logging.getLogger(__name__)
PRETRAINED_MODELS = (
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "maskrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn_v2",
    "keypointrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
    "retinanet_resnet50_fpn_v2",
)


def pretrained_model(name: str) -> "FasterRCNN | RetinaNet":
    """torchvision's model with its COCO weights, which are read as any other checkpoint is."""
    from unittest.mock import patch

    import torchvision  # slow to import

    from roiserve.convert.importers.rcnn.sources.unpickler import read_checkpoint

    weights = torchvision.models.get_model_weights(name).COCO_V1
    file = _download(weights.url)
    try:
        checkpoint = read_checkpoint(file)
        if checkpoint.placeholders:
            raise ModelError(f"it names {quoted(checkpoint.placeholders[0])}, which was not run")
        # The choice of weights also sets the norms and their epsilon, so torchvision must make it.
        with patch.object(weights, "get_state_dict", return_value=checkpoint.contents):
            return torchvision.models.get_model(name, weights=weights).eval()
    except (ModelError, OSError, RuntimeError, TypeError) as error:
        raise ModelError(
            f"cannot read the weights of {name} from {file}. Delete it, and it will be downloaded "
            f"again. The cause: {error!s:.300}"
        ) from error


def _download(url: str) -> Path:
    """The file in torchvision's own cache, which is fetched if it is not there."""
    from torch import hub

    file = Path(hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            start_of_sha256 = file.stem.rpartition("-")[2]
            hub.download_url_to_file(url, str(file), start_of_sha256, progress=os.isatty(2))
    except Exception as error:  # urllib's, the disk's or the checksum's
        raise ModelError(
            f"cannot fetch {url} ({error}). Download it another way, into {file.parent}, and try "
            f"again."
        ) from error
    return file


def pretrained_labels(name: str) -> list[str]:
    """The model's class names without the background. Unused ids are named N/A."""
    import torchvision

    return list(torchvision.models.get_model_weights(name).COCO_V1.meta["categories"][1:])


def is_pretrained_name(model: str) -> bool:
    """Whether an argument means a published model. A folder of that name wins."""
    return model in PRETRAINED_MODELS and not os.path.lexists(Path(model, SPEC_FILE))


def cached_folder(name: str) -> Path:
    return cache_folder() / "models" / f"v{NEWEST_FORMAT_VERSION}" / name


def resolve_pretrained(model: str) -> str:
    """The cached folder of a published name, made if it is not there. Any other stays as it is."""
    if not is_pretrained_name(model):
        return model
    folder = cached_folder(model)
    if not (folder / SPEC_FILE).is_file():
        _log.info("Importing %s into %s (once)", model, folder)
        # In a child, so that a server never reads a pickle. Its progress goes to our stderr.
        child = subprocess.run(child_command(__name__, model), stdout=subprocess.PIPE)
        if child.returncode:
            cause = child.stdout.decode(errors="replace").strip()
            raise ModelError(cause or f"importing {model} ended with status {child.returncode}")
    return str(folder)


def _import_into_cache(name: str) -> None:
    from roiserve.convert.importers.rcnn.from_module import import_live_model

    folder = cached_folder(name)
    try:
        with atomic_folder(folder) as staging:
            import_live_model(pretrained_model(name), pretrained_labels(name), staging)
    except OSError as error:
        raise ModelError(
            f"cannot store {name} in {folder.parent}: {error.strerror}. Set XDG_CACHE_HOME to a "
            f"folder that can be written."
        ) from error


if __name__ == "__main__":
    try:
        _import_into_cache(sys.argv[1])
    except RoiserveError as refusal:
        print(refusal)
        sys.exit(1)
