"""A labelled folder with masks, which a detector can learn in seconds."""

import numpy as np
from PIL import Image, ImageDraw


def write_triangles(folder, size, **splits):
    """YOLO polygons: a few red triangles on grey, none of which is its own mirror image."""
    random = np.random.default_rng(0)
    cells = [(x, y) for x in range(0, size[0] - 70, 70) for y in range(0, size[1] - 70, 70)]
    for split, count in splits.items():
        (folder / split).mkdir(parents=True)
        for index in range(count):
            image, lines = Image.new("RGB", size, "grey"), []
            for cell in random.permutation(cells)[:5]:
                (x, y), side = cell + random.integers(20, size=2), random.integers(35, 50)
                corners = np.array([(x, y), (x, y + side), (x + side, y + side)])
                ImageDraw.Draw(image).polygon(corners.ravel().tolist(), "red")
                lines.append(" ".join(map(str, [0, *((corners + 0.5) / size).ravel()])))
            image.save(folder / split / f"{index}.png")
            (folder / split / f"{index}.txt").write_text("\n".join(lines))
    (folder / "classes.txt").write_text("sail")
    return folder
