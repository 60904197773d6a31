"""A labelled folder that a detector can learn in seconds."""

import numpy as np
from PIL import Image, ImageDraw

from testing.seeded import LABELS

OBJECT = (
    "<object><name>{}</name><bndbox>"
    "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def write_squares(folder, **splits):
    """A VOC folder of coloured squares on grey. The first image has none."""
    random = np.random.default_rng(0)
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    for split, count in splits.items():
        names = [f"{split}{index}" for index in range(count)]
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names))
        for index, name in enumerate(names):
            image, objects = Image.new("RGB", (160, 120), "grey"), ""
            if index:
                x, y, side = random.integers((0, 0, 35), (100, 60, 60))
                ImageDraw.Draw(image).rectangle(
                    (x, y, x + side - 1, y + side - 1), LABELS[index % 3]
                )
                objects = OBJECT.format(LABELS[index % 3], x + 1, y + 1, x + side, y + side)
            image.save(folder / "JPEGImages" / f"{name}.jpg")
            (folder / "Annotations" / f"{name}.xml").write_text(
                f"<annotation>{objects}</annotation>"
            )
    return folder
