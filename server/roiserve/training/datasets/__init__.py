"""Labelled folders in the Pascal VOC, COCO and YOLO layouts."""

from roiserve.training.datasets.photos import LabelledPhoto, decoded_with, only_readable
from roiserve.training.datasets.reading import Dataset, read_dataset

__all__ = ["Dataset", "LabelledPhoto", "decoded_with", "only_readable", "read_dataset"]
