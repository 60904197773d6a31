"""Reads the XML of OpenCV's `cv::dpm`. Its cascade only saves time there, and is left out."""

from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from roiserve.convert.importers.dpm.star_model import Array, Mixture, Part, Star
from roiserve.core.errors import ModelError
from roiserve.system.parsers import parse_xml, read_bounded

_MAX_BYTES = 16 << 20


def read(path: Path) -> Mixture:
    try:
        top = parse_xml(read_bounded(path, _MAX_BYTES))
    except ElementTree.ParseError as error:
        raise ModelError(f"it is not XML: {error}") from None
    except (ValueError, LookupError) as error:  # its size, its encoding or its entities
        raise ModelError(str(error)) from None

    def number(name: str) -> float:
        if (values := _numbers(_child(top, name))).size != 1:
            raise ModelError(f"its <{name}> must hold one number")
        return values.item()

    def filters(name: str) -> list[Array]:
        channels = int(number("NumFeatures"))
        return [
            _numbers(_child(node, "data")).reshape(
                int(_child(node, "rows").text or ""), -1, channels
            )
            for node in _child(top, name)
        ]

    anchors, costs, by_octave = (
        list(map(_numbers, _child(top, name)))
        for name in ("Anchor", "Deformation", "LocationWeight")
    )
    counts, biases = (_numbers(_child(top, name)) for name in ("NumParts", "Bias"))
    if counts.sum() != len(anchors):
        raise ModelError("its NumParts do not add up to its number of anchors")
    parts = (Part(*fields) for fields in zip(filters("PartFilters"), anchors, costs, strict=True))
    components = zip(filters("RootFilters"), counts, biases, by_octave, strict=True)
    stars = [
        # The first weight is for an octave with no roots, and OpenCV has none past the third.
        Star(root, list(islice(parts, int(count))), bias + np.append(weights[1:], 0))
        for root, count, bias, weights in components
    ]
    settings = {
        "origin": "opencv",
        "cell_size": number("SBin"),
        "levels_an_octave": number("Interval"),
        "extra_octave": False,
    }
    return Mixture(stars, path.stem, number("ScoreThreshold"), settings)


def _child(parent: ElementTree.Element, name: str) -> ElementTree.Element:
    if (child := parent.find(name)) is None:
        raise ModelError(f"it has no <{name}>, so it is not a model of OpenCV's dpm module")
    return child


def _numbers(element: ElementTree.Element) -> Array:
    try:
        return np.array((element.text or "").split(), np.float64)
    except ValueError as error:
        raise ModelError(f"its <{element.tag}> must hold numbers ({error})") from None
