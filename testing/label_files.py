"""The files of labelled folders. Each format describes the same box in the same image."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from roiserve.core.images import Size
from roiserve.training.datasets import LabelledImage, read_dataset
from testing.seeded import encode
from testing.squares import OBJECT

BOX = [10.5, 20, 60, 45.25]
IMAGE = encode(Image.new("RGB", (100, 50)), "JPEG")
SQUARE = [20, 10, 40, 10, 40, 30, 20, 30]
BOM = "\ufeff"
YOLO = f"{BOM}1 0.3525 0.6525 0.495 0.505\r\n"
NAMES = "no\r\ncafé cat\r\n"


def voc(*boxes, size=(100, 50), more=""):
    objects = "".join(OBJECT.format("café cat", *box) for box in boxes)
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f'{BOM}<?xml version="1.0"?><annotation>{more}{sides}{objects}</annotation>'


def coco(*names, **changes):
    """The first image has a box."""
    images = [
        {"id": 5 * i, "file_name": n, "width": 100, "height": 50} for i, n in enumerate(names)
    ]
    box = {"id": 1, "image_id": 0, "category_id": 17, "bbox": [10.5, 20, 49.5, 25.25]} | changes
    categories = [{"id": 0, "name": "animals"}, {"id": 17, "name": "café cat"}]
    return BOM + json.dumps({"images": images, "annotations": [box], "categories": categories})


def labelme(*shapes, **changes):
    fields = {"imagePath": "..\\a.jpg", "imageData": None, "imageHeight": 50, "imageWidth": 100}
    return json.dumps({"version": "5.5.0", "shapes": shapes, **fields, **changes})


def shape(kind, *points, label="café cat", **more):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind, **more}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def only_image(root, files):
    """Writes `a.jpg` and these files, and reads the folder's one image."""
    (image,) = read_dataset(write(root, {"a.jpg": IMAGE} | files)).train
    return image


def decode_masks(image):
    return [coco_masks.decode(one.rle(image.size)).astype(bool) for one in image.segmentations]


def numbered_pixels():
    """Pixels that number two objects. The second is `SQUARE`, with a hole."""
    pixels = np.zeros((50, 100), np.uint8)
    pixels[10:30, 20:40], pixels[25:50, 60:100], pixels[15:20, 25:30] = 2, 1, 0
    return pixels


def labels_by_image(root):
    data = read_dataset(root)
    return {str(x.path.relative_to(root)): x.labels for x in (*data.train, *data.test) if x.labels}


def labelled_image(boxes, labels, difficult=(), crowd=()):
    flags = (np.isin(np.arange(len(boxes)), marked) for marked in (difficult, crowd))
    return LabelledImage(Path(), Size(100, 100), np.array(boxes, np.float32), labels, *flags)
