"""Readers of users' files for a child process to run. It imports little, so they start quickly."""

import logging
from contextlib import suppress

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.core.errors import RoiserveError
from roiserve.training.datasets import read_dataset


def read_labels_and_masks(path):
    for image in read_dataset(path.parent).train:
        for outline in filter(None, image.segmentations[:20]):
            with suppress(ValueError):
                outline.rle(image.size)


def read_darknet(path):
    from_darknet(path, path.with_name("w.weights"), None, None)


def read_or_explain_each(read, path, contents):
    logging.disable()
    for data in contents:
        path.write_bytes(data)
        with suppress(RoiserveError):
            read(path)
