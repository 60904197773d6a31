"""Pascal VOC: an XML file an image."""

import math
from pathlib import Path
from xml.etree import ElementTree

from roiserve.core.images import Size
from roiserve.system.parsers import MAX_TEXT_BYTES, parse_xml, read_small
from roiserve.training.datasets.annotations import LABEL_STUDIO, Annotation, Mark
from roiserve.training.datasets.file_index import Tree
from roiserve.training.datasets.text import Faults, mentions, number


def read_voc(tree: Tree, faults: Faults) -> list[Annotation]:
    annotations = []
    for path in tree.with_suffix(".xml"):
        with faults.leaving_out(path):
            if annotation := _read(path):
                annotations.append(annotation)

    # VOC counts pixels from 1, and includes the last. CVAT and Label Studio measure from 0.
    corners = (x for one in annotations for mark in one.marks for x in mark.box if math.isfinite(x))
    if all(corner >= 1 and corner.is_integer() for corner in corners):
        for one in annotations:
            one.marks = [
                m._replace(box=(m.box[0] - 1, m.box[1] - 1, *m.box[2:])) for m in one.marks
            ]
    return annotations


def _read(path: Path) -> Annotation | None:
    data = read_small(path, MAX_TEXT_BYTES).lstrip()
    if data and not mentions(data, b"<annotation"):  # some other XML
        return None
    root = parse_xml(data)
    if root.tag != "annotation":
        return None
    sides = [_number(root, f"size/{side}") for side in Size._fields]
    frame = Size(*map(int, sides)) if all(1 < side < math.inf for side in sides) else None
    return Annotation(
        path,
        # Files get renamed in pairs, which leaves `filename` stale.
        path.with_suffix("").as_posix(),
        frame,
        other_name=_text(root, "filename"),
        marks=[_mark(item) for item in root.findall("object")],
        has_upright_boxes=_text(root, "owner/name") == LABEL_STUDIO,
    )


def _mark(item: ElementTree.Element) -> Mark:
    if item.find("robndbox") is None:
        box = [_number(item, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        degrees = number(item.findtext("attributes/attribute[name='rotation']/value") or 0)
    else:  # from roLabelImg
        tags = ("cx", "cy", "w", "h", "angle")
        x, y, width, height, angle = (_number(item, f"robndbox/{tag}") for tag in tags)
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        degrees = math.degrees(angle)
    is_difficult = _text(item, "difficult").lower() in ("1", "true")
    return Mark(_text(item, "name"), box, difficult=is_difficult, degrees=degrees)


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: ElementTree.Element, tag: str) -> float:
    return number(_text(element, tag))
