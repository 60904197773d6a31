"""Trains a torchvision Mask R-CNN on Penn-Fudan: python -m benchmarks.penn_fudan --help

Penn-Fudan is by Wang, Shi, Song and Shen (2007). The last 50 of its 170 images are held out.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as coco_masks
from safetensors.torch import load_file
from torchvision.models.detection import MaskRCNN, backbone_utils
from torchvision.ops import masks_to_boxes
from torchvision.transforms.functional import to_tensor

from benchmarks.torchvision_training import Example, train
from roiserve.store.hub import DETR_RESNET_50
from roiserve.system.allocator import keep_freed_memory

WEIGHTS_FILE, DATA_FOLDER = "mask_rcnn.pth", "data"
_TEST_IMAGES = 50


def mask_rcnn() -> MaskRCNN:
    """An R50-FPN for one class and a small input. Its ResNet is the hub's, and stays frozen."""
    backbone = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, trainable_layers=0
    )
    source = DETR_RESNET_50
    stored = load_file(hf_hub_download(source.repository, source.file, revision=source.revision))
    backbone.body.load_state_dict(
        {key: stored[source.prefix + key] for key in backbone.body.state_dict()}
    )
    return MaskRCNN(
        backbone,
        num_classes=2,
        min_size=256,
        max_size=352,
        rpn_pre_nms_top_n_train=500,
        rpn_post_nms_top_n_train=300,
        box_batch_size_per_image=48,
    )


def _masks_of(image: Path) -> NDArray[np.bool_]:
    """[people, height, width]"""
    numbers = np.array(Image.open(image.parents[1] / "PedMasks" / f"{image.stem}_mask.png"))
    masks: NDArray[np.bool_] = numbers == np.unique(numbers)[1:, None, None]
    return masks


def _write_as_coco(paths: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, path in enumerate(paths, 1):
        shutil.copyfile(path, folder / path.name)
        masks = _masks_of(path)
        _, height, width = masks.shape
        images.append({"id": image_id, "file_name": path.name, "height": height, "width": width})
        for mask in masks:
            rle = coco_masks.encode(np.asfortranarray(mask))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 1,
                    "iscrowd": 0,
                    "area": int(mask.sum()),
                    "bbox": coco_masks.toBbox(rle).tolist(),
                    "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
                }
            )
    categories = [{"id": 1, "name": "person"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))


def _example(image: Path) -> Example:
    """An image and its targets, mirrored half of the time."""
    pixels, masks = to_tensor(Image.open(image).convert("RGB")), torch.from_numpy(_masks_of(image))
    if torch.rand(()) < 0.5:
        pixels, masks = pixels.flip(-1), masks.flip(-1)
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])  # past the last pixel
    labels = torch.ones(len(masks), dtype=torch.int64)
    return pixels, {"boxes": boxes, "labels": labels, "masks": masks.to(torch.uint8)}


def main(penn_fudan: Path, out: Path, epochs: int = 6) -> None:
    """Writes the weights, and the data as COCO, to OUT. Run it again to resume."""
    keep_freed_memory()
    images = sorted(penn_fudan.glob("PNGImages/*.png"))
    training = images[:-_TEST_IMAGES]
    _write_as_coco(training, out / DATA_FOLDER / "train")
    _write_as_coco(images[-_TEST_IMAGES:], out / DATA_FOLDER / "test")

    torch.manual_seed(0)
    train(mask_rcnn(), training, _example, epochs, out / WEIGHTS_FILE)


if __name__ == "__main__":
    typer.run(main)
