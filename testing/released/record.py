"""Records what a release stores and offers, in tests/released. Run it from that release's checkout:

    .venv/bin/python -m testing.released.record VERSION

The release's own code writes every file. Large tensors are cut down to a repeating pattern of
signs, so that the archive is small.
"""

import hashlib
import json
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import torchvision
from huggingface_hub import constants
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save

import roiserve
from roiserve.convert.export import settings_digest
from roiserve.spec import BackboneSource
from roiserve.store.checksums import save_tensors
from roiserve.store.folder import load_model, open_folder
from roiserve.training import checkpoint, run
from roiserve.training.recipe import output_layers, untrained_detector
from roiserve.tuning import samples, tuner
from roiserve_client import Client
from testing import seeded, source_models
from testing.batch_jobs import batch_ink
from testing.darknet import SMALL_CFG, write_weights
from testing.environment import ROOT
from testing.released.surface import public_surface
from testing.server_process import roiserve_here, running_server

MODELS = ("trained", "imported", "exported", "yolo", "dpm", "tuned")
TRAINING = {"family": "faster-rcnn", "epochs": 2, "validate": False, "tile": 128, "masks": True}
OPTIONS = {"max_boxes": 5, "tile": 0}  # the rule that merges tiles is not stored, and may improve
PERIOD = 509


def repeating(tensor):
    if tensor.numel() < 64:
        return tensor
    period = tensor.flatten()[:PERIOD].sign() * tensor.abs().mean()
    repeated = period.repeat(tensor.numel() // PERIOD + 1)
    return repeated[: tensor.numel()].reshape(tensor.shape).clone()


def repeating_first(save):
    """Wraps a function that serialises tensors."""
    return lambda tensors, *rest: save({k: repeating(v) for k, v in tensors.items()}, *rest)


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


def write_dataset(folder):
    """Two images with a triangle each, as a COCO data set. Each is a little wider than a tile."""
    (folder / "train").mkdir(parents=True)
    images, annotations = [], []
    for number, colour in enumerate(("green", "red"), 1):
        x, y = 20 * number, 15 * number
        corners = [x, y + 50, x + 30, y, x + 60, y + 50]
        image = Image.new("RGB", (160, 120), "grey")
        ImageDraw.Draw(image).polygon(corners, colour)
        image.save(folder / "train" / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 160, "height": 120})
        ids = dict.fromkeys(("id", "image_id", "category_id"), number)
        annotations.append(ids | {"bbox": [x, y, 60, 50], "segmentation": [corners]})
    categories = [{"id": 1, "name": "green"}, {"id": 2, "name": "red"}]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "train" / "_annotations.coco.json").write_text(json.dumps(coco))


def decisive_detector(*arguments):
    """An untrained one whose scores are well spread, so that rounding cannot change their order."""
    detector = untrained_detector(*arguments)
    for layer in output_layers(detector):
        detector.get_parameter(f"{layer}.weight").data *= 30
        detector.get_parameter(f"{layer}.bias").data.zero_()
    return detector


def write_training(root):
    """A finished run, and one that was stopped after its first step."""
    backbone, real_save = write_backbone(root / "hub"), checkpoint.Checkpoint.save

    def save_and_stop(*arguments):
        real_save(*arguments)
        raise KeyboardInterrupt

    with (
        patch.object(run, "default_spec", lambda *kind: seeded.small_spec(backbone, *kind)),
        patch.object(run, "untrained_detector", decisive_detector),
        patch.object(checkpoint, "save", repeating_first(save)),
    ):
        run.train_model(root / "data", root / "trained", run.Settings(**TRAINING))
        with (
            patch.object(checkpoint.Checkpoint, "save", save_and_stop),
            patch("roiserve.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 0),
            suppress(KeyboardInterrupt),
        ):
            run.train_model(root / "data", root / "stopped", run.Settings(**TRAINING))


def write_imports(root, scratch):
    roiserve.import_torchvision(seeded.torchvision_whole(), scratch / "plain", seeded.LABELS)
    image = root / "photo.png"
    roiserve_here("import", scratch / "plain", "--calibrate", image, "--out", root / "imported")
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


def write_tuned(root, scratch):
    """With so large a budget, tuning changes every setting that it can."""
    (photos := scratch / "photos").mkdir()
    for seed in range(6):
        seeded.photo(128, 96, seed).save(photos / f"{seed}.png")
    with (
        patch.object(samples, "MIN_PHOTOS", 6),
        patch.object(tuner, "MIN_OBJECTS", 1),
        patch.object(tuner, "_MIN_AP", 0),
    ):
        roiserve_here("tune", scratch / "plain", photos, "--max-loss=200", "--out", root / "tuned")


def write_batch_jobs(root):
    """A job in each format. Its one file does not exist, so its name is the same everywhere."""
    (listing := root / "batch.txt").write_text("/absent.png\n")
    for format in ("jsonl", "parquet"):
        batch_ink(listing, "--out", root / f"batch-{format}", "--format", format)


def write_architectures(root, scratch):
    """Networks that are too large to keep: each one's settings, and the shapes of its weights."""
    for name in ("detectron2_mask_group_norm", "mmdetection_cascade_mask_resnext"):
        (source := scratch / f"{name}_source").mkdir()
        source_models.restore_recorded(name, source)
        roiserve_here("import", source / "model.pth", "--out", scratch / name)
        keep_architecture(scratch / name, root)
    for name in ("fasterrcnn_mobilenet_v3_large_fpn", "maskrcnn_resnet50_fpn_v2"):
        model = getattr(torchvision.models.detection, name)(weights_backbone=None, num_classes=3)
        roiserve.import_torchvision(model.eval(), scratch / name)
        keep_architecture(scratch / name, root)


def keep_architecture(model, root):
    (kept := root / "architectures" / model.name).mkdir(parents=True)
    (kept / "model.json").write_bytes((model / "model.json").read_bytes())
    weights = load_file(model / "weights.safetensors")
    (kept / "shapes.json").write_text(json.dumps({k: v.shape for k, v in weights.items()}))


def record_answers(root):
    """Writes answers.json, and returns the metrics of the server that gave them."""
    variables = {"HF_HUB_CACHE": str(root / "hub"), "ROISERVE_PRECISION": "fp32"}
    answers = {}
    with (
        running_server(*(root / name for name in MODELS), **variables) as server,
        Client(server.address) as client,
    ):
        for model in client.list_models():
            result = client.detect(root / "photo.png", model.name, model.min_score, **OPTIONS)
            answers[model.name] = {
                "digest": result.model_digest,
                "detections": [(d.label, d.score, d.box) for d in result.detections],
                "masks": [d.mask.rle for d in result.detections if d.mask],
                "keypoints": [d.keypoints for d in result.detections if d.keypoints],
            }
        metrics = server.scrape()
    (root / "answers.json").write_text(json.dumps(answers, indent=1))
    return metrics


def manifest_text(root):
    """What the files do not show: the run's options, and each model's digest and stages."""
    models = {name: load_model(str(root / name)) for name in MODELS if name != "exported"}
    manifest = {
        "training": TRAINING,
        "settings_digests": {name: settings_digest(model.spec) for name, model in models.items()},
        "stages": {
            name: [stage for stage, _ in model.detector.named_children()]
            for name, model in models.items()
        },
        "architectures": {
            folder.name: settings_digest(open_folder(str(folder)).spec)
            for folder in sorted((root / "architectures").iterdir())
        },
    }
    return json.dumps(manifest, indent=1) + "\n"


def anonymise(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(release):
    torch.manual_seed(0)
    out = ROOT / "tests" / "released"
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as scratch,
        patch.object(constants, "HF_HUB_CACHE", f"{folder}/hub"),
        patch("roiserve.store.folder.save_tensors", repeating_first(save_tensors)),
    ):
        root = Path(folder)
        write_dataset(root / "data")
        seeded.photo(400, 300).save(root / "photo.png")
        write_training(root)
        write_imports(root, Path(scratch))
        write_tuned(root, Path(scratch))
        write_batch_jobs(root)
        write_architectures(root, Path(scratch))
        surface = public_surface(ROOT, record_answers(root))
        (out / f"{release}.txt").write_text("".join(f"{line}\n" for line in surface))
        (out / f"{release}.json").write_text(manifest_text(root))
        with tarfile.open(out / f"{release}.tar.xz", "w:xz") as archive:
            archive.add(root, ".", filter=anonymise)


if __name__ == "__main__":
    main(sys.argv[1])
