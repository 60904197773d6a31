"""Labelled folders in the Pascal VOC, COCO and YOLO layouts."""

from roiserve.training.datasets.annotations import (
    LabelledImage,
    drop_unreadable,
    set_decode_options,
)
from roiserve.training.datasets.loader import Dataset, read_dataset

__all__ = ["Dataset", "LabelledImage", "drop_unreadable", "read_dataset", "set_decode_options"]
