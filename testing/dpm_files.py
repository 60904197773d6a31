"""Part models that are made from one patch of an image, in the formats that we import."""

from functools import cache

import numpy as np
import torch
from PIL import Image

from testing.ops import references

ANCHORS = [(0, 0), (2, 5)]  # x and y, in a window of 6 rows and 4 columns


def save_mat(path, fields):
    from scipy.io import savemat  # here, so that `make gpu-check` can collect tests without it

    savemat(path, fields)


def planes(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def template(features):
    """A filter that answers its own patch with 1."""
    centred = features - features.mean((0, 1))
    return (centred / (centred * features).sum()).double().numpy()


@cache
def patch_scene():
    """An image, and the filters of its patch from 40, 24 to 72, 72."""
    blobs = np.random.default_rng(0).integers(256, size=(16, 20, 3), dtype=np.uint8)
    image = Image.fromarray(blobs).resize((160, 128), Image.Resampling.BICUBIC)
    coarse, fine = (
        torch.nn.functional.pad(references.hog(planes(image), cell).permute(1, 2, 0), (0, 1))
        for cell in (8, 4)
    )
    parts = [template(fine[5 + y :, 9 + x :][:6, :6]) for x, y in ANCHORS]
    return image, template(coarse[2:8, 4:8]), parts


def write_xml(folder):
    """The patch's model in OpenCV's format."""
    _, root, parts = patch_scene()

    def listed(name, items):
        return f"<{name}>{''.join(f'<_>{item}</_>' for item in items)}</{name}>"

    def matrix(values):
        return f"<rows>{len(values)}</rows><data>{' '.join(map(str, values.flat))}</data>"

    numbers = {"SBin": 8, "NumFeatures": 32, "Interval": 3, "ScoreThreshold": -0.5}
    fields = [
        *(f"<{k}>{v}</{k}>" for k, v in (numbers | {"Bias": -2.25, "NumParts": 2}).items()),
        listed("RootFilters", [matrix(root)]),
        listed("PartFilters", map(matrix, parts)),
        listed("Anchor", (f"{x} {y}" for x, y in ANCHORS)),
        listed("Deformation", ["0.05 0.01 0.05 0"] * 2),
        listed("LocationWeight", ["0 0.25 0"]),
    ]
    (folder / "patch.xml").write_text(f"<opencv_storage>{''.join(fields)}</opencv_storage>")
    return folder / "patch.xml"


def write_mat(folder):
    """The same star and its mirror, with a regression that moves three edges, two by a part."""
    _, root, parts = patch_scene()

    def cells(items):
        array = np.empty(len(items), object)
        for index, item in enumerate(items):
            array[index] = item
        return array

    weights = [root, *parts, [1e3, 0, 1e3, 0], [0.05, 0.01, 0.05, 0], 0.0, [0.0] * 3, -0.2]
    free = {"offset": {"blocklabel": 6}, "loc": {"blocklabel": 7}}
    filters, movers, stars = [], [], []
    for flip in (0, 1):
        for index, values in enumerate(weights[:3]):
            filters.append({"blocklabel": index + 1, "size": values.shape[:2], "flip": flip})
            costs = {"blocklabel": 5 if index else 4, "flip": flip}
            movers.append(free | {"rhs": 7 + len(filters), "def": costs})
        anchors = [(0, 0, 0), *((2 - x if flip else x, y, 1) for x, y in ANCHORS)]
        window = {"detwindow": (6, 4), "shiftwindow": (0, 0), "anchor": cells(anchors)}
        stars.append(
            free | window | {"rhs": np.arange(2, 5) + 3 * flip, "offset": {"blocklabel": 8}}
        )
    _, _, first_x, _, _, second_y, one = np.eye(7)
    fit = {"x1": first_x / 2, "y1": 0 * one, "x2": one * 10 / 31, "y2": second_y / 2}
    model = {
        **{"class": "patch", "type": "M", "start": 1, "sbin": 8, "interval": 3, "thresh": -1.0},
        "features": {"bias": 10, "extra_octave": 0},
        "blocks": cells([{"w": np.ravel(values, order="F")} for values in weights]),
        "filters": cells(filters),
        "symbols": cells([{"filter": max(0, number - 7)} for number in range(1, 14)]),
        "rules": cells([cells(stars), *movers]),
        "bboxpred": cells([fit, fit]),
    }
    save_mat(folder / "patch.mat", {"model": model})
    return folder / "patch.mat"
