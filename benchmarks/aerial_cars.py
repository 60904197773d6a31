"""Trains a torchvision Faster R-CNN on aerial cars: python -m benchmarks.aerial_cars --help

The images and labels are from github.com/jekhor/aerial-cars-dataset. Many are frames of one video,
so the test split takes whole videos. All classes become one, `vehicle`.
"""

import shutil
from pathlib import Path

import torch
import typer
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torchvision.models.detection import FasterRCNN, backbone_utils
from torchvision.ops import box_area, box_convert
from torchvision.transforms.functional import to_tensor

from benchmarks.torchvision_training import Example, train
from roiserve.system.allocator import keep_freed_memory

WEIGHTS_FILE, DATA_FOLDER = "faster_rcnn.pth", "data"
_TEST_PATTERNS = ("DJI_0762*", "DJI_0013*", "*.JPG")
_IMAGE_SUFFIXES = (".jpg", ".png")
_SHORT_SIDE, _LONG_SIDE, _CROP_SIDE = 800, 1333, 192


def faster_rcnn(**settings: int) -> FasterRCNN:
    """An R18-FPN for one class, at 800 pixels. Its ResNet is timm's `a1`, and stays frozen."""
    backbone = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, trainable_layers=0
    )
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    backbone.body.load_state_dict({key: stored[key] for key in backbone.body.state_dict()})
    return FasterRCNN(backbone, num_classes=2, **settings)


def _write_as_yolo(aerial_cars: Path, out: Path) -> None:
    for image in _images_in(aerial_cars):
        folder = out / ("test" if any(map(image.match, _TEST_PATTERNS)) else "train")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, folder / image.name)
        rows = [line.split() for line in image.with_suffix(".txt").read_text().splitlines()]
        lines = [" ".join(["0", *row[1:]]) for row in rows if row]
        (folder / f"{image.stem}.txt").write_text("\n".join(lines))
    (out / "classes.txt").write_text("vehicle\n")


def _images_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.suffix.lower() in _IMAGE_SUFFIXES]


def _example(image: Path) -> Example:
    """A square around a random car, at the scale at which the model sees the whole image."""
    photo = Image.open(image).convert("RGB")
    scale = min(_SHORT_SIDE / min(photo.size), _LONG_SIDE / max(photo.size))
    lines = image.with_suffix(".txt").read_text().splitlines()
    shares = torch.tensor([list(map(float, line.split()[1:])) for line in lines]).view(-1, 4)
    size = scale * torch.tensor(photo.size)
    boxes = box_convert(shares, "cxcywh", "xyxy") * size.repeat(2)

    anchor = boxes[torch.randint(len(boxes), ()), :2] if len(boxes) else size * torch.rand(2)
    corner = (anchor - _CROP_SIDE * torch.rand(2)).clamp(torch.zeros(2), size - _CROP_SIDE - 1)
    source = torch.cat([corner, corner + _CROP_SIDE]) / scale
    crop = photo.resize((_CROP_SIDE,) * 2, Image.Resampling.BILINEAR, tuple(source.tolist()))
    visible = (boxes - corner.repeat(2)).clamp(0, _CROP_SIDE)
    boxes = visible[box_area(visible) > box_area(boxes) / 2]

    pixels = to_tensor(crop)
    if torch.rand(()) < 0.5:
        pixels, boxes = pixels.transpose(1, 2), boxes[:, [1, 0, 3, 2]]
    if torch.rand(()) < 0.5:
        pixels, boxes = pixels.flip(1, 2), _CROP_SIDE - boxes[:, [2, 3, 0, 1]]
    return pixels, {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}


def main(aerial_cars: Path, out: Path, epochs: int = 8) -> None:
    """Writes the weights, and the data in YOLO's layout, to OUT. Run it again to resume."""
    keep_freed_memory()
    _write_as_yolo(aerial_cars, out / DATA_FOLDER)
    torch.manual_seed(0)
    images = _images_in(out / DATA_FOLDER / "train")
    model = faster_rcnn(
        min_size=_CROP_SIDE,
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=200,
        box_batch_size_per_image=48,
    )
    train(model, images, _example, epochs, out / WEIGHTS_FILE)


if __name__ == "__main__":
    typer.run(main)
