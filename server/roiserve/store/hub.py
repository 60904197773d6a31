"""The pretrained backbone that a model's heads were trained on: fetched once, checked always."""

import errno
import hashlib
import logging
from pathlib import Path

import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file

from roiserve.core.errors import ModelError
from roiserve.models.backbones.resnet import ResNet
from roiserve.models.layers.batch_norm import fold_batch_norm
from roiserve.spec import BackboneSource

_log = logging.getLogger(__name__)
_DISK_ERRNOS = {
    *(errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT),
    *(errno.ENOENT, errno.ENOTDIR, errno.EEXIST),
}

DETR_RESNET_50 = BackboneSource(
    repository="facebook/detr-resnet-50",
    revision="1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    file="model.safetensors",
    prefix="model.backbone.conv_encoder.model.",
    sha256="830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
)


def load_backbone(source: BackboneSource) -> ResNet:
    path = _fetch(source)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != source.sha256:
        raise ModelError(
            f"{path.resolve()} is not the backbone that this model was trained on: its SHA-256 "
            f"is {digest}, not {source.sha256}. Delete it, and it will be fetched again."
        )
    weights = {key.removeprefix(source.prefix): value for key, value in load_file(path).items()}
    with torch.device("meta"):
        resnet = ResNet()
    try:
        for name, conv, norm in resnet.torchvision_names():
            resnet.get_submodule(name).load_state_dict(
                fold_batch_norm(weights, conv, norm), assign=True
            )
    except KeyError as key:
        raise ModelError(f"{path} has no ResNet-50 under {source.prefix!r}: no {key}") from None
    return resnet


def _fetch(source: BackboneSource) -> Path:
    cached = try_to_load_from_cache(source.repository, source.file, revision=source.revision)
    if isinstance(cached, str):
        return Path(cached)
    _log.info("Fetching the backbone from %s (once)", source.repository)
    try:
        return Path(hf_hub_download(source.repository, source.file, revision=source.revision))
    except Exception as error:  # the hub's client passes on its HTTP library's own types
        if isinstance(error, OSError) and error.errno in _DISK_ERRNOS:
            raise ModelError(
                f"cannot store the backbone in {constants.HF_HUB_CACHE}: {error.strerror}. "
                f"Set HF_HUB_CACHE to a folder that can be written, and has 200 MB free."
            ) from error
        raise ModelError(
            f"cannot fetch the backbone, {source.file} of {source.repository}, from the Hugging "
            f"Face hub ({type(error).__name__}). Check the network and HTTPS_PROXY, or set "
            f"HF_ENDPOINT to a mirror. For a machine with no network, run `hf download "
            f"{source.repository} {source.file} --revision {source.revision}` on another, and copy "
            f"its ~/.cache/huggingface here."
        ) from error
