"""Labelled folders in the Pascal VOC, COCO and YOLO layouts."""

from roiserve.training.datasets.annotations import LabelledImage, decoded_with, only_readable
from roiserve.training.datasets.loader import Dataset, read_dataset

__all__ = ["Dataset", "LabelledImage", "decoded_with", "only_readable", "read_dataset"]
