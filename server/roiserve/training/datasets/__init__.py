"""Labelled folders in the Pascal VOC, COCO, YOLO and labelme layouts, or with images of masks."""

from roiserve.training.datasets.annotations import LabelledImage
from roiserve.training.datasets.loader import Dataset, read_dataset

__all__ = ["Dataset", "LabelledImage", "read_dataset"]
