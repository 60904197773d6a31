"""A made-up data set in COCO's form, which a detector learns within seconds."""

import json

import numpy as np
from PIL import Image, ImageDraw

CLASSES = {"disc": (24, (220, 60, 50)), "triangle": (3, (50, 90, 230))}
"""Each one's number of corners, and its colour."""
EXIF_ORIENTATION = 0x0112


def write_shapes(folder, sizes, seed):
    """Writes a photo of each size into a new folder, and their labels into FOLDER.json."""
    folder.mkdir()
    random = np.random.default_rng(seed)
    images, annotations = [], []
    for number, (width, height) in enumerate(sizes, 1):
        image = Image.fromarray(random.integers(90, 150, (height, width, 3), np.uint8))
        for category, (corners, colour) in enumerate(CLASSES.values(), 1):
            outline = _polygon(corners, image.size, random)
            ImageDraw.Draw(image).polygon(outline.ravel().tolist(), colour)
            sides = np.ptp(outline, axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": category,
                    "bbox": [*outline.min(0), *sides],
                    "area": sides.prod(),
                    "segmentation": [outline.ravel().tolist()],
                    "iscrowd": 0,
                }
            )
        name = f"{number}.jpg"
        image.save(folder / name, quality=95)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    folder.with_suffix(".json").write_text(json.dumps(labels))


def store_sideways(photo):
    """Rewrites a photo as a phone would store it, with a tag that says how to turn it."""
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    with Image.open(photo) as image:
        sideways = image.transpose(Image.Transpose.ROTATE_90)
    sideways.save(photo, exif=exif, quality=95)


def freeze_large_layers(model):
    """A ResNet's last layers hold nearly all of its weights, and the shapes do not need them."""
    for weight in model.parameters():
        if weight.ndim == 4 and weight.numel() > 250_000:
            weight.requires_grad_(False)


def _polygon(corners, size, random):
    radius = random.uniform(0.17, 0.3) * min(size)
    centre = random.uniform(radius, np.subtract(size, radius))
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return centre + radius * np.column_stack([np.sin(angles), -np.cos(angles)])
