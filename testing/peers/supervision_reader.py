"""Prints what supervision reads from a COCO data set."""

import json
import sys
from pathlib import Path

import supervision

labels = Path(sys.argv[1])
dataset = supervision.DetectionDataset.from_coco(str(labels.parent), str(labels), force_masks=True)
images = [
    {
        "shape": pixels.shape,
        "boxes": found.xyxy.tolist(),
        "labels": [dataset.classes[number] for number in found.class_id],
        "masks": found.mask.tolist() if "ring" in path else None,
    }
    for path, pixels, found in dataset
]
print(json.dumps(images))
