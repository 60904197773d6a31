"""Pascal VOC: an XML file an image."""

import math
from pathlib import Path
from xml.etree import ElementTree

from roiserve.core.images import Size
from roiserve.system.parsers import MAX_TEXT_BYTES, parse_xml, read_bounded
from roiserve.training.datasets.annotations import LABEL_STUDIO, AnnotatedObject, Annotation
from roiserve.training.datasets.file_index import FileTree
from roiserve.training.datasets.text import Warnings, contains_ascii, number


def read_voc(tree: FileTree, warnings: Warnings) -> list[Annotation]:
    annotations = []
    for path in tree.with_suffix(".xml"):
        with warnings.skip_if_unreadable(path):
            if annotation := _read(path):
                annotations.append(annotation)

    # VOC counts pixels from 1, and includes the last. CVAT and Label Studio measure from 0.
    boxes = (obj.box for annotation in annotations for obj in annotation.objects)
    if all(x >= 1 and x.is_integer() for box in boxes for x in box if math.isfinite(x)):
        for annotation in annotations:
            for index, obj in enumerate(annotation.objects):
                x1, y1, x2, y2 = obj.box
                annotation.objects[index] = obj._replace(box=(x1 - 1, y1 - 1, x2, y2))
    return annotations


def _read(path: Path) -> Annotation | None:
    data = read_bounded(path, MAX_TEXT_BYTES).lstrip()
    if data and not contains_ascii(data, b"<annotation"):  # some other XML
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
        fallback_name=_text(root, "filename"),
        objects=[_parse_object(item) for item in root.findall("object")],
        has_upright_boxes=_text(root, "owner/name") == LABEL_STUDIO,
    )


def _parse_object(item: ElementTree.Element) -> AnnotatedObject:
    if item.find("robndbox") is None:
        box = [_number(item, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        degrees = number(item.findtext("attributes/attribute[name='rotation']/value") or 0)
    else:  # from roLabelImg
        tags = ("cx", "cy", "w", "h", "angle")
        x, y, width, height, angle = (_number(item, f"robndbox/{tag}") for tag in tags)
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        degrees = math.degrees(angle)
    is_difficult = _text(item, "difficult").lower() in ("1", "true")
    return AnnotatedObject(_text(item, "name"), box, difficult=is_difficult, degrees=degrees)


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: ElementTree.Element, tag: str) -> float:
    return number(_text(element, tag))
