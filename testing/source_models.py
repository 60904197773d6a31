"""Other frameworks' models, on real backbones, with heads scaled to give many detections."""

import json
import pickle
import zipfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

from roiserve.comparison.predictions import UNUSED, Predictions
from roiserve.comparison.recordings import CocoResult
from roiserve.comparison.summary import Comparison
from roiserve.convert.importers.recorder import run_torchvision
from roiserve.core.images import Size
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.store.hub import DETR_RESNET_50
from roiserve_client import Box, Detection, Keypoint, Mask
from testing.peers import seeding
from testing.seeded import encode, even_out_levels

PEERS = Path(seeding.__file__).parent
SMALL = {
    "min_size": 160,
    "max_size": 256,
    "rpn_pre_nms_top_n_test": 60,
    "rpn_post_nms_top_n_test": 60,
}
SMALL_FLAGS = ("--short-side=160", "--long-side=256", "--proposals=60")


@cache
def real_resnet(bottlenecks=True):
    if not bottlenecks:
        return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    source = DETR_RESNET_50
    weights = load_file(hf_hub_download(source.repository, source.file, revision=source.revision))
    return {key.removeprefix(source.prefix): value for key, value in weights.items()}


def torchvision_model(
    name, classes=7, kind=detection.FasterRCNN, norm=FrozenBatchNorm2d, **settings
):
    """`name` is one of torchvision's detectors, or a ResNet to put a pyramid and `kind` on."""
    with torch.device("meta"):  # spares their initialisation
        if name.startswith(("resnet", "resnext")):
            pyramid = detection.backbone_utils.resnet_fpn_backbone
            backbone = pyramid(
                backbone_name=name, weights=None, norm_layer=norm, trainable_layers=5
            )
        else:
            backbone = None
    if backbone is None:
        model = getattr(detection, name)(weights_backbone=None, num_classes=classes + 1, **settings)
    else:
        model = kind(backbone.to_empty(device="cpu"), classes + 1, **settings)
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    is_seeded = "mobilenet" in name or "resnext" in name or norm is not FrozenBatchNorm2d
    resnet = {} if is_seeded else real_resnet(name not in ("resnet18", "resnet34"))
    weights = seeding.seeded_weights(shapes, resnet)
    model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    if "mobilenet" in name:
        _calibrate(model.backbone)
    even_out_levels(model.eval().backbone)
    return model


@torch.no_grad()
def _calibrate(backbone):
    """Gives the normalisation of a backbone with seeded weights real statistics."""

    def measure(norm, inputs):
        norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))
        norm.running_var += 0.1

    for block in backbone.modules():  # or, unlike a trained network, it would amplify rounding
        if getattr(block, "use_res_connect", False):
            block.block[-1][1].weight *= 0.2
    norms = (
        m for m in backbone.modules() if isinstance(m, torch.nn.BatchNorm2d | FrozenBatchNorm2d)
    )
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    backbone.eval()(4 * to_tensor(seeding.photo(256, 256))[None] - 2)
    for hook in hooks:
        hook.remove()


def recorded(name):
    """A framework's state dict, as arrays, and its answers by photo size."""
    with np.load(PEERS / f"{name}.npz") as file:
        answers = dict(file)
    shapes = json.loads(str(answers.pop("about")))["shapes"]
    weights = seeding.seeded_weights(shapes, real_resnet(), "caffe" in name or "detectron" in name)
    return weights, {tuple(map(int, size.split("x"))): rows for size, rows in answers.items()}


def restore_recorded(name, folder):
    """Writes a checkpoint as its framework saved it, with any config.yaml. Returns its answers."""
    with zipfile.ZipFile(PEERS / f"{name}.zip") as kept:
        about = json.loads(kept.read("about.json"))
        weights = seeding.seeded_weights(about["shapes"], {}, True, about.get("gains")).values()
        by_checksum = {zlib.crc32(value.tobytes()): value for value in weights}
        with zipfile.ZipFile(folder / "model.pth", "w") as saved:
            for entry, checksum in about["checksums"].items():
                is_seeded = checksum in by_checksum
                saved.writestr(
                    entry, by_checksum[checksum].tobytes() if is_seeded else kept.read(entry)
                )
        if "config.yaml" in kept.namelist():
            kept.extract("config.yaml", folder)
    return dict(zip(seeding.WHOLE_PHOTO_SIZES, about["answers"], strict=True))


def recorded_answer(recorded, size, spec):
    detections = [
        Detection(
            spec.labels[int(label)],
            score,
            Box(*box),
            mask=Mask(size, recorded["masks"][row]) if "masks" in recorded else None,
            keypoints=tuple(map(Keypoint._make, recorded["keypoints"][row]))
            if "keypoints" in recorded
            else None,
        )
        for row, (label, score, *box) in enumerate(recorded["rows"])
    ]
    return Predictions(detections, spec.thresholds.min_score, spec.thresholds.max_boxes)


def torchvision_predictions(model, image, spec):
    """The model's own result, under the spec's labels."""
    has_own_ids = spec.family == "retinanet" or spec.roi_head.unused_classes
    numbers = spec.coco_ids if has_own_ids else range(1, len(spec.labels) + 1)
    names = dict(zip(numbers, spec.labels, strict=True))
    rows = [CocoResult(image_id=0, **one) for one in run_torchvision(model, image)]
    detections = [row.detection(names.get(row.category_id, UNUSED)) for row in rows]
    return Predictions(detections, spec.thresholds.min_score, spec.thresholds.max_boxes)


def save_as_detectron2(weights, path):
    path.write_bytes(pickle.dumps({"model": weights, "__author__": "tests"}, protocol=2))


def photo(height, width):
    return Image.fromarray(seeding.photo(height, width))


def answers_of(engine, *images):
    sizing = engine.spec.preprocessing.sizing
    return engine.run([decode(encode(image), sizing) for image in images]).instances


def assert_same_answer(expected, found, at_least):
    """Every object matches, with no allowance for near ties. Those at a cut-off may not."""
    comparison = Comparison()
    comparison.add(Path("photo"), expected, found)
    assert comparison.counts["matched"] == comparison.objects >= at_least, comparison.counts


def assert_agree(ours, theirs, spec, at_least=15):
    """Boxes within half a pixel and scores within 0.001."""
    limits = spec.thresholds.min_score, spec.thresholds.max_boxes
    ours, theirs = (
        Predictions([Detection(x.label, x.score, Box(*x.box)) for x in side], *limits)
        for side in (ours, theirs)
    )
    assert_same_answer(theirs, ours, at_least)


def assert_agree_whole(engine, image, theirs, at_least=15):
    """As `assert_agree`, with masks at an IoU of 0.99 and keypoints within a pixel."""
    ours = Predictions.from_instances(
        *answers_of(engine, image), Size(image.height, image.width), engine.spec
    )
    assert_same_answer(theirs, ours, at_least)
    best, their_best = ours.detections[0], theirs.detections[0]
    assert (best.mask is None) == (their_best.mask is None)
    assert (best.keypoints is None) == (their_best.keypoints is None)
    if best.mask:  # masks that were all empty or all full would show little
        assert max(len(one.mask.counts) for one in ours.detections) > 100
    if best.keypoints:
        scores = ([point.score for point in one.keypoints] for one in (best, their_best))
        np.testing.assert_allclose(*scores, rtol=2e-3, atol=1e-5)


def assert_matches_torchvision(folder, model, engine="torch"):
    engine = open_engine(str(folder), "cpu", PlanOptions(engine, "fp32", batch_size=1))
    engine.prepare(next(engine.warm_up_batches()))  # as a server would
    for image in (photo(113, 150), photo(700, 400)):
        assert_agree_whole(engine, image, torchvision_predictions(model, image, engine.spec))
    return engine.spec
