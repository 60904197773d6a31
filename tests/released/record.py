"""Records what release 03cbfb1 stores and offers. Run it from a checkout of that release:

    PYTHONPATH=. python THIS_FOLDER/record.py

The release's own code writes every file. Large tensors are cut down to a repeating pattern of
signs, so that the archive is small.
"""

import hashlib
import json
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch
from urllib.request import ProxyHandler, build_opener

import torch
import torchvision
from huggingface_hub import constants
from roiserve.models.spec import BackboneSource
from safetensors.torch import save
from surface import public_surface
from torchvision.models.detection import FasterRCNN, backbone_utils

import roiserve
from roiserve.training import checkpoint, run
from roiserve_client import Client
from testing import seeded
from testing.darknet import SMALL_CFG, write_weights
from testing.server_process import roiserve_here, running_server
from testing.squares import write_squares

HERE, RELEASE = Path(__file__).parent, "03cbfb1"
PERIOD = 2039


def repeating(tensor):
    if tensor.numel() < 64:
        return tensor
    period = tensor.flatten()[:PERIOD].sign() * tensor.abs().mean()
    repeated = period.repeat(tensor.numel() // PERIOD + 1)
    return repeated[: tensor.numel()].reshape(tensor.shape).clone()


def save_repeating(tensors, *metadata):
    return save({name: repeating(tensor) for name, tensor in tensors.items()}, *metadata)


def tamed(network):
    """Small residual branches, so that an untrained ResNet's activations stay in range."""
    weights = {name: repeating(tensor) for name, tensor in network.state_dict().items()}
    for name in weights:
        if name.endswith(("bn2.weight", "bn3.weight")):
            weights[name] = weights[name] * 0.3
    return weights


def write_backbone(hub):
    data = save(tamed(torchvision.models.resnet50()))
    snapshot = hub / "models--released--resnet" / "snapshots" / seeded.REVISION
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").write_bytes(data)
    return BackboneSource(
        repository="released/resnet",
        revision=seeded.REVISION,
        file="model.safetensors",
        prefix="",
        sha256=hashlib.sha256(data).hexdigest(),
    )


def write_training(root):
    """A finished run, and one that was stopped after its first step."""
    backbone, real_save = write_backbone(root / "hub"), checkpoint.Checkpoint.save

    def save_and_stop(*arguments):
        real_save(*arguments)
        raise KeyboardInterrupt

    with (
        patch.object(constants, "HF_HUB_CACHE", str(root / "hub")),
        patch.object(run, "default_spec", lambda *kind: seeded.small_spec(backbone, *kind)),
        patch("roiserve.models.folder.save", save_repeating),
        patch.object(checkpoint, "save", save_repeating),
    ):
        run.train_model(root / "data", root / "trained", run.Settings(epochs=2, validate=False))
        with (
            patch.object(checkpoint.Checkpoint, "save", save_and_stop),
            patch("roiserve.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 0),
            suppress(KeyboardInterrupt),
        ):
            run.train_model(root / "data", root / "stopped", run.Settings(epochs=2, validate=False))


def write_imports(root, scratch):
    backbone = backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    limits = {"rpn_pre_nms_top_n_test": 40, "rpn_post_nms_top_n_test": 20}
    model = FasterRCNN(backbone, 3, min_size=96, max_size=128, **limits)
    model.load_state_dict(tamed(model))
    roiserve.import_torchvision(model, scratch / "plain")
    photo = root / "photo.png"
    roiserve_here("import", scratch / "plain", "--calibrate", photo, "--out", root / "imported")
    roiserve_here("export", root / "imported", "--out", root / "exported")
    (root / "exported" / "weights.safetensors").unlink()  # so that the graph must be what answers
    (root / "exported" / "calibration.safetensors").unlink()
    (cfg := scratch / "yolo.cfg").write_text(SMALL_CFG)
    roiserve_here(
        "import", cfg, write_weights(cfg, scratch / "yolo.weights"), "--out", root / "yolo"
    )
    seeded.write_dpm(root / "dpm")
    settings = json.loads((root / "dpm" / "model.json").read_text())
    settings["thresholds"]["min_score"] = 0.001  # seeded filters score low
    (root / "dpm" / "model.json").write_text(json.dumps(settings))


def record_answers(root):
    names = ("trained", "imported", "exported", "yolo", "dpm")
    variables = {"HF_HUB_CACHE": str(root / "hub"), "ROISERVE_PRECISION": "fp32"}
    with (
        running_server(*(root / name for name in names), **variables) as server,
        Client(server.address) as client,
    ):
        answers = {}
        for model in client.list_models():
            result = client.detect(root / "photo.png", model.name, model.min_score, max_boxes=5)
            rows = [(one.label, one.score, one.box) for one in result.detections]
            answers[model.name] = {"digest": result.model_digest, "detections": rows}
        (root / "answers.json").write_text(json.dumps(answers, indent=1))
        text = build_opener(ProxyHandler({})).open(server.metrics_url).read().decode()
    lines = public_surface(Path.cwd(), text)
    (HERE / f"{RELEASE}.txt").write_text("".join(f"{line}\n" for line in lines))


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        root = Path(folder)
        write_squares(root / "data", train=2)
        seeded.photo(400, 300).save(root / "photo.png")
        write_training(root)
        write_imports(root, Path(scratch))
        record_answers(root)
        with tarfile.open(HERE / f"{RELEASE}.tar.xz", "w:xz") as archive:
            archive.add(root, ".", filter=anonymous)


if __name__ == "__main__":
    main()
