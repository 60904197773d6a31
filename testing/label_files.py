"""The files of labelled folders. Each format describes the same box in the same image."""

import json

from PIL import Image

from testing.seeded import encode
from testing.squares import OBJECT

BOX = [10.5, 20, 60, 45.25]
PHOTO = encode(Image.new("RGB", (100, 50)), "JPEG")
BOM = "\ufeff"
YOLO = f"{BOM}1 0.3525 0.6525 0.495 0.505\r\n"
NAMES = "no\r\ncafé cat\r\n"


def voc(*boxes, size=(100, 50), more=""):
    objects = "".join(OBJECT.format("café cat", *box) for box in boxes)
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f'{BOM}<?xml version="1.0"?><annotation>{more}{sides}{objects}</annotation>'


def coco(*names, **changes):
    """The first photo has a box."""
    images = [
        {"id": 5 * i, "file_name": n, "width": 100, "height": 50} for i, n in enumerate(names)
    ]
    box = {"id": 1, "image_id": 0, "category_id": 17, "bbox": [10.5, 20, 49.5, 25.25]} | changes
    categories = [{"id": 0, "name": "animals"}, {"id": 17, "name": "café cat"}]
    return BOM + json.dumps({"images": images, "annotations": [box], "categories": categories})


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root
