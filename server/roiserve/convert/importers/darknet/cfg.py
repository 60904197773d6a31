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
_REQUIRED_VALUES: dict[str, dict[str, int | str]] = {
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


class DarknetConfig(NamedTuple):
    width: int
    height: int
    letterbox: bool
    classes: int
    layers: list[dict[str, Any]]
    """As `model.json` has them."""
    batch_norm_layers: set[int]
    """The convolutions that have batch normalisation."""


@dataclass
class _Section:
    kind: str
    line: int
    settings: dict[str, str] = field(default_factory=dict)

    def error(self, cause: str) -> ModelError:
        return ModelError(f"[{self.kind}] on line {self.line} {cause}")

    def numbers(self, key: str, kind: Callable[[str], _Number]) -> list[_Number]:
        if key not in self.settings:
            raise self.error(f"has no {key}")
        try:
            return [kind(word) for word in self.settings[key].rstrip(",").split(",")]
        except ValueError:
            raise self.error(f"has {key}={self.settings[key]}, where numbers belong") from None

    def number(self, key: str, kind: Callable[[str], _Number], default: Any = None) -> _Number:
        if key not in self.settings and default is not None:
            return kind(default)
        first, *others = self.numbers(key, kind)
        if others:
            raise self.error(f"has {key}={self.settings[key]}, but only one number is supported")
        return first

    def require_supported(self) -> None:
        if self.kind not in _REQUIRED_VALUES:
            raise self.error(f"is not supported. These are: {', '.join(_REQUIRED_VALUES)}")
        strides = dict.fromkeys(("stride_x", "stride_y"), self.number("stride", int, 1))
        for key, required in (_REQUIRED_VALUES[self.kind] | strides).items():
            value = self.settings.get(key)
            if value and required != (
                value if isinstance(required, str) else self.number(key, float)
            ):
                raise self.error(f"has {key}={value}, which is not supported")


def parse(text: str) -> DarknetConfig:
    net, *layers = _parse_sections(text)
    if net.kind != "net" or any(layer.kind == "net" for layer in layers):
        raise ModelError("it must have one [net], before its layers")
    classes = {layer.number("classes", int, 20) for layer in layers if layer.kind == "yolo"}
    if len(classes) != 1:
        raise ModelError("it needs [yolo] layers, all with the same number of classes")
    if not 1 <= (count := classes.pop()) <= MAX_LABELS:
        raise ModelError(f"it has classes={count}, which is not from 1 to {MAX_LABELS:,}")
    return DarknetConfig(
        net.number("width", int),
        net.number("height", int),
        bool(net.number("letter_box", int, 0)),
        count,
        [{"kind": layer.kind, **_layer_fields(layer, index)} for index, layer in enumerate(layers)],
        {index for index, layer in enumerate(layers) if layer.number("batch_normalize", int, 0)},
    )


def _parse_sections(text: str) -> list[_Section]:
    sections: list[_Section] = []
    for number, raw_line in enumerate(text.splitlines(), 1):
        line = re.sub(r"[#;].*|\s", "", raw_line)
        key, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[(.*)\]", line):
            sections.append(_Section(_ALIASES.get(header[1], header[1]), number))
        elif equals and sections:
            sections[-1].settings.setdefault(key, value)  # Darknet, too, takes the first
        elif line:
            raise ModelError(f"line {number} is neither [section] nor key=value: {raw_line!r:.60}")
    if not sections:
        raise ModelError("it is empty")
    for section in sections:
        section.require_supported()
    return sections


def _layer_fields(section: _Section, index: int) -> dict[str, Any]:
    """A layer's fields in `model.json`, with Darknet's defaults."""

    def integer(key: str, default: int | None = None) -> int:
        return section.number(key, int, default)

    def absolute(layer: int) -> int:
        if not -index <= layer < index:
            raise section.error(f"reads layer {layer}, but only {index} come before it")
        return layer % index

    match section.kind:
        case "convolutional":
            activation = section.settings.get("activation", "logistic")
            if activation not in ("linear", "leaky", "relu"):
                raise section.error(f"has activation={activation}, which is not supported")
            fields = {key: integer(key, 1) for key in ("filters", "size", "stride", "groups")}
            padding = fields["size"] // 2 if integer("pad", 0) else integer("padding", 0)
            return {**fields, "padding": padding, "activation": activation}
        case "shortcut":
            return {"source": absolute(integer("from"))}
        case "route":
            return {"layers": list(map(absolute, section.numbers("layers", int)))}
        case "upsample":
            return {"stride": integer("stride", 2)}
        case "maxpool":
            size = integer("size", integer("stride", 1))
            if integer("padding", size - 1) != size - 1:
                raise section.error("has a padding other than size - 1, which is not supported")
            return {"size": size, "stride": integer("stride", 1)}
        case "yolo":
            scale = section.number("scale_x_y", float, 1)
            return {"anchors": _anchors(section), "centre_scale": scale}
    return {}


def _anchors(section: _Section) -> list[tuple[float, float]]:
    sides = section.numbers("anchors", float)
    pairs = list(zip(sides[::2], sides[1::2], strict=False))
    mask = section.numbers("mask", int) if "mask" in section.settings else range(len(pairs))
    if len(sides) % 2 or not all(0 <= index < len(pairs) for index in mask):
        raise section.error("needs a width and a height for each anchor in its mask")
    return [pairs[index] for index in mask]
