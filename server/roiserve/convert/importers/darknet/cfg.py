"""Reads a Darknet `.cfg` file."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from roiserve.core.errors import ModelError
from roiserve.spec.common import MAX_LABELS

_Number = TypeVar("_Number", int, float)
_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}
# Settings that would change the answers, with the value at which they do not.
_NEUTRAL: dict[str, dict[str, int | str]] = {
    "net": {"channels": 3},
    "convolutional": {
        "dilation": 1,
        **dict.fromkeys(("binary", "xnor", "flipped", "antialiasing", "coordconv", "dontload"), 0),
        **dict.fromkeys(("dontloadscales", "cbn"), 0),
        "share_index": "none",
    },
    "shortcut": {"activation": "linear", "weights_type": "none", "alpha": 1, "beta": 1},
    "route": {"groups": 1},
    "upsample": {"scale": 1},
    "maxpool": dict.fromkeys(("maxpool_depth", "antialiasing"), 0),
    "dropout": {},
    "yolo": {"new_coords": 0},
}


class Network(NamedTuple):
    width: int
    height: int
    letterbox: bool
    classes: int
    layers: list[dict[str, Any]]
    """As `model.json` has them."""
    normalised: set[int]
    """The convolutions that have batch normalisation."""


@dataclass
class _Section:
    kind: str
    line: int
    settings: dict[str, str] = field(default_factory=dict)

    def fault(self, cause: str) -> ModelError:
        return ModelError(f"[{self.kind}] on line {self.line} {cause}")

    def numbers(self, key: str, kind: Callable[[str], _Number]) -> list[_Number]:
        if key not in self.settings:
            raise self.fault(f"has no {key}")
        try:
            return [kind(word) for word in self.settings[key].rstrip(",").split(",")]
        except ValueError:
            raise self.fault(f"has {key}={self.settings[key]}, where numbers belong") from None

    def number(self, key: str, kind: Callable[[str], _Number], default: Any = None) -> _Number:
        if key not in self.settings and default is not None:
            return kind(default)
        first, *others = self.numbers(key, kind)
        if others:
            raise self.fault(f"has {key}={self.settings[key]}, but only one number is supported")
        return first

    def require_supported(self) -> None:
        if self.kind not in _NEUTRAL:
            raise self.fault(f"is not supported. These are: {', '.join(_NEUTRAL)}")
        strides = dict.fromkeys(("stride_x", "stride_y"), self.number("stride", int, 1))
        for key, neutral in (_NEUTRAL[self.kind] | strides).items():
            given = self.settings.get(key)
            if given and neutral != (
                given if isinstance(neutral, str) else self.number(key, float)
            ):
                raise self.fault(f"has {key}={given}, which is not supported")


def parse(text: str) -> Network:
    net, *sections = _sections(text)
    if net.kind != "net" or any(one.kind == "net" for one in sections):
        raise ModelError("it must have one [net], before its layers")
    classes = {one.number("classes", int, 20) for one in sections if one.kind == "yolo"}
    if len(classes) != 1:
        raise ModelError("it needs [yolo] layers, all with the same number of classes")
    if not 1 <= (count := classes.pop()) <= MAX_LABELS:
        raise ModelError(f"it has classes={count}, which is not from 1 to {MAX_LABELS:,}")
    return Network(
        net.number("width", int),
        net.number("height", int),
        bool(net.number("letter_box", int, 0)),
        count,
        [{"kind": one.kind, **_fields(one, index)} for index, one in enumerate(sections)],
        {index for index, one in enumerate(sections) if one.number("batch_normalize", int, 0)},
    )


def _sections(text: str) -> list[_Section]:
    sections: list[_Section] = []
    for number, written in enumerate(text.splitlines(), 1):
        line = re.sub(r"[#;].*|\s", "", written)
        key, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[(.*)\]", line):
            sections.append(_Section(_ALIASES.get(header[1], header[1]), number))
        elif equals and sections:
            sections[-1].settings.setdefault(key, value)  # Darknet, too, takes the first
        elif line:
            raise ModelError(f"line {number} is neither [section] nor key=value: {written!r:.60}")
    if not sections:
        raise ModelError("it is empty")
    for section in sections:
        section.require_supported()
    return sections


def _fields(section: _Section, index: int) -> dict[str, Any]:
    """With Darknet's defaults."""

    def whole(key: str, default: int | None = None) -> int:
        return section.number(key, int, default)

    def absolute(layer: int) -> int:
        if not -index <= layer < index:
            raise section.fault(f"reads layer {layer}, but only {index} come before it")
        return layer % index

    match section.kind:
        case "convolutional":
            activation = section.settings.get("activation", "logistic")
            if activation not in ("linear", "leaky", "relu"):
                raise section.fault(f"has activation={activation}, which is not supported")
            fields = {key: whole(key, 1) for key in ("filters", "size", "stride", "groups")}
            padding = fields["size"] // 2 if whole("pad", 0) else whole("padding", 0)
            return {**fields, "padding": padding, "activation": activation}
        case "shortcut":
            return {"source": absolute(whole("from"))}
        case "route":
            return {"layers": list(map(absolute, section.numbers("layers", int)))}
        case "upsample":
            return {"stride": whole("stride", 2)}
        case "maxpool":
            size = whole("size", whole("stride", 1))
            if whole("padding", size - 1) != size - 1:
                raise section.fault("has a padding other than size - 1, which is not supported")
            return {"size": size, "stride": whole("stride", 1)}
        case "yolo":
            scale = section.number("scale_x_y", float, 1)
            return {"anchors": _anchors(section), "centre_scale": scale}
    return {}


def _anchors(section: _Section) -> list[tuple[float, float]]:
    sides = section.numbers("anchors", float)
    pairs = list(zip(sides[::2], sides[1::2], strict=False))
    mask = section.numbers("mask", int) if "mask" in section.settings else range(len(pairs))
    if len(sides) % 2 or not all(0 <= at < len(pairs) for at in mask):
        raise section.fault("needs a width and a height for each anchor in its mask")
    return [pairs[at] for at in mask]
