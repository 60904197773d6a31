"""Small models with seeded weights, and photos to show it. Nothing here needs a network."""

import hashlib
import io
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import torch
import torchvision
from PIL import Image
from safetensors.torch import save
from torchvision.models.detection import (
    MaskRCNN,
    faster_rcnn,
    fasterrcnn_resnet50_fpn,
    keypoint_rcnn,
    mask_rcnn,
)
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

import roiserve
from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.convert.importers.dpm import star_model
from roiserve.models.backbones.resnet import ResNet
from roiserve.spec import BackboneSource
from roiserve.spec.two_stage import LightMaskHeadSpec
from roiserve.store.folder import save_model
from roiserve.training.recipe import default_spec, output_layers, untrained_detector
from testing.darknet import SHORTCUTS_CFG, write_weights, yolov3_cfg
from testing.peers import seeding
from testing.specs import LABELS, small_spec

REVISION = "0" * 40


def torchvision_resnet():
    """Its batch normalisation has real statistics, so folding has something to get wrong."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        resnet = torchvision.models.resnet50()
        for name, norm in resnet.named_modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1
                norm.weight.uniform_(0.5, 1.5).mul_(0.1 if name.endswith("bn3") else 1)
                norm.bias.normal_(std=0.1)
        resnet(torch.nn.functional.interpolate(torch.randn(4, 3, 6, 6), 128, mode="bilinear"))
    return resnet.eval()


def publish_backbone(hub_cache):
    """Puts the backbone where the hub's client would have left it."""
    weights = torchvision_resnet().state_dict()
    data = save({f"body.{name}": value for name, value in weights.items()})
    snapshot = hub_cache / "models--seeded--resnet" / "snapshots" / REVISION
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").write_bytes(data)
    return BackboneSource(
        repository="seeded/resnet",
        revision=REVISION,
        file="model.safetensors",
        prefix="body.",
        sha256=hashlib.sha256(data).hexdigest(),
    )


def write_model(folder, spec):
    """Its output layers are scaled up, to give many boxes with well-spread scores."""
    detector = untrained_detector(spec, ResNet(), seed=0)
    with torch.no_grad():
        layers = output_layers(detector)
        gains = (150, 10, *[40] * (len(layers) - 3), 150)
        for layer, gain in zip(layers, gains, strict=True):
            detector.get_parameter(f"{layer}.weight").mul_(gain)
            detector.get_parameter(f"{layer}.bias").zero_()
    save_model(folder, spec, detector)
    return folder


def write_dpm(folder):
    """As large as OpenCV's model of a person."""
    random = np.random.default_rng(0)

    def star():
        root, *filters = (random.normal(0, 0.02, (*size, 32)) for size in [(15, 5)] + [(6, 6)] * 8)
        costs = np.array([0.05, 0, 0.05, 0])
        parts = [
            star_model.Part(one, np.array([2, 3 * at]), costs) for at, one in enumerate(filters)
        ]
        return star_model.Star(root, parts, np.full(3, -2.0))

    settings = {"origin": "opencv", "cell_size": 8, "levels_an_octave": 5, "extra_octave": False}
    save_model(
        folder,
        *star_model.assemble(star_model.Mixture([star(), star()], "it", -2.0, settings), None),
    )


def write_yolo(folder, cfg_text):
    folder.mkdir()
    (cfg := folder / "yolo.cfg").write_text(cfg_text)
    save_model(folder, *from_darknet(cfg, write_weights(cfg, folder / "yolo.weights"), None, None))


def torchvision_fpn(classes, **settings):
    """A Faster R-CNN R50-FPN, whose heads are scaled to give many detections."""
    model = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=classes + 1, **settings)
    resnet = {name: value.numpy() for name, value in torchvision_resnet().state_dict().items()}
    even_out_levels(seed_weights(model, resnet).backbone)
    return model


def seed_weights(model, resnet=()):
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    weights = seeding.seeded_weights(shapes, dict(resnet))
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
    return model.eval()


def torchvision_whole():
    """A small R-CNN with both masks and keypoints."""
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    model = MaskRCNN(
        backbone,
        min_size=96,
        max_size=128,
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=40,
        box_detections_per_img=20,
        box_head=faster_rcnn.TwoMLPHead(256 * 7 * 7, 64),
        box_predictor=faster_rcnn.FastRCNNPredictor(64, 1 + len(LABELS)),
        mask_head=mask_rcnn.MaskRCNNHeads(256, [32, 32], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(32, 16, 1 + len(LABELS)),
    )
    heads = model.roi_heads
    heads.keypoint_roi_pool = heads.mask_roi_pool
    heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(256, [32])
    heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(32, 3)
    even_out_levels(seed_weights(model).backbone)
    return model


@torch.no_grad()
def even_out_levels(backbone):
    """Trunks' outputs differ in size, and large ones would saturate the heads."""
    levels = backbone.body(4 * to_tensor(seeding.photo(128, 128))[None] - 2).values()
    for level, lateral in zip(levels, backbone.fpn.inner_blocks, strict=True):
        lateral[0].weight /= 3 * level.square().mean().sqrt()


def write_small(folder, kind, backbone):
    """`kind` is fpn, whole, yolo, dpm, light-masks, or a family that we train."""
    match kind:
        case "fpn":
            limits = {"rpn_pre_nms_top_n_test": 60, "rpn_post_nms_top_n_test": 40}
            model = torchvision_fpn(len(LABELS), min_size=96, max_size=128, **limits)
            roiserve.import_torchvision(model, folder)
        case "whole":
            roiserve.import_torchvision(torchvision_whole(), folder, LABELS)
        case "yolo":
            write_yolo(folder, SHORTCUTS_CFG)
        case "dpm":
            write_dpm(folder)
        case "light-masks":
            changes = {"format_version": 2, "mask_head": LightMaskHeadSpec(threshold=0.5)}
            write_model(folder, small_spec(backbone).model_copy(update=changes))
        case _:
            write_model(folder, small_spec(backbone, family=kind))
    return folder


def photo(width, height, seed=0):
    blobs = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="PNG", **options):
    if format == "HEIF":
        pillow_heif.register_heif_opener()  # for its writer; the server registers nothing
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_full_size(root):
    """Models and photos for `make gpu-check` to time."""
    backbone = publish_backbone(root / "hub")
    labels = [f"class {number}" for number in range(20)]
    for family in ("rfcn", "faster-rcnn"):
        spec = default_spec(labels, family).model_copy(update={"backbone": backbone})
        write_model(root / family, spec)
    fpn = torchvision_fpn(90)
    torch.save(fpn.state_dict(), root / "torchvision.pth")
    roiserve.import_torchvision(fpn, root / "fpn")
    write_dpm(root / "dpm")
    write_yolo(root / "yolo", yolov3_cfg(608))
    (root / "photos").mkdir()
    for seed, size in enumerate([(500, 375), (500, 333), (375, 500), (640, 480)] * 4):
        photo(*size, seed).save(root / "photos" / f"{seed}.jpg")


if __name__ == "__main__":
    write_full_size(Path(sys.argv[1]))
