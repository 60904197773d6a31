"""Turns a decoded frame into the image that a player shows, and loses nothing on the way."""

from __future__ import annotations

import math
import struct
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

from PIL import Image

from roiserve_client.cli.video.decoder import Frame, RawFrame
from roiserve_client.cli.video.pyav import require_av
from roiserve_common.errors import invalid

_MAX_STRETCH = 10
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, by their numbers in ITU-T H.273
_TO_SRGB = {"dst_color_trc": 13, "dst_color_primaries": 1}
_PNG_COLOUR_TYPES = {3: 2, 4: 6}  # by the count of bands


class Renderer:
    """Keep one for a whole stream: the tables for HDR take seconds to make."""

    def __init__(self) -> None:
        scaler = require_av().video.reformatter
        self._reformatter, flags = scaler.VideoReformatter(), scaler.Interpolation
        # By default FFmpeg repeats each chroma sample, and rounds down. An image decoder does not.
        self._flags = flags.BILINEAR | flags.FULL_CHR_H_INT | flags.ACCURATE_RND

    def render(self, raw: RawFrame) -> Frame:
        try:
            layers = self._layers(raw)
        except require_av().FFmpegError as error:
            raise invalid(
                f"cannot convert its {raw.pixels.format.name}: {error.strerror}"
            ) from None
        if matrix := _display_matrix(raw.pixels):
            layers = [_as_displayed(layer, *matrix) for layer in layers]
        image = layers[0] if len(layers) == 1 else _deep_png(layers)
        return Frame(raw.number, raw.seconds, image, raw.rate)

    def _layers(self, raw: RawFrame) -> list[Image.Image]:
        """One image, or one for each band of deep colour."""
        stored = raw.pixels.format
        has_alpha = stored.has_palette or any(component.is_alpha for component in stored.components)
        is_grey = sum(not component.is_alpha for component in stored.components) == 1
        # Deep grey and RGB may be a sensor's counts, so the model's range must see all their bits.
        # Deep YUV and HDR are made for a screen.
        is_deep = stored.components[0].bits > 8 and (is_grey or stored.is_rgb)
        if not is_deep or raw.pixels.color_trc in _HDR_TRANSFERS:
            if not has_alpha:
                return self._planes(raw, "rgb24", "RGB")
            (image,) = self._planes(raw, "rgba", "RGBA")
            is_opaque = image.getchannel("A").getextrema() == (255, 255)
            return [image.convert("RGB") if is_opaque else image]  # which is sent sooner
        if is_grey and not has_alpha:
            return self._planes(raw, "gray16le", "I;16")
        green, blue, red, *alpha = self._planes(
            raw, "gbrap16le" if has_alpha else "gbrp16le", "I;16"
        )
        return [red, green, blue, *alpha]

    def _planes(self, raw: RawFrame, pixel_format: str, mode: str) -> list[Image.Image]:
        size = _square_pixel_size(raw)
        colours = _TO_SRGB if raw.pixels.color_trc in _HDR_TRANSFERS else {}
        converted = self._reformatter.reformat(
            raw.pixels, *size, pixel_format, interpolation=self._flags, **colours
        )
        return [_plane_to_image(plane, mode) for plane in converted.planes]


def _plane_to_image(plane: Any, mode: str) -> Image.Image:
    size, row_order = (plane.width, plane.height), -1 if plane.line_size < 0 else 1
    return Image.frombytes(mode, size, plane, "raw", mode, abs(plane.line_size), row_order)


def _square_pixel_size(raw: RawFrame) -> tuple[int, int]:
    """One side is stretched, since shrinking the other would lose detail."""
    aspect = raw.pixel_aspect
    if not 1 / _MAX_STRETCH <= aspect <= _MAX_STRETCH:
        raise invalid(f"it says that a pixel is {aspect:g} times as wide as high, which cannot be")
    return round(raw.pixels.width * max(aspect, 1)), round(raw.pixels.height / min(aspect, 1))


def _display_matrix(pixels: Any) -> tuple[int, int, int, int] | None:
    """The a, b, c and d that move a point (x, y) to (ax + cy, bx + dy)."""
    # `pixels.side_data` makes a reference cycle, which would keep the frame until a collection.
    side_data = require_av().sidedata.sidedata.SideDataContainer(pixels)
    if (matrix := side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    return a, b, c, d


def _as_displayed(image: Image.Image, a: int, b: int, c: int, d: int) -> Image.Image:
    clockwise = round(math.degrees(math.atan2(b, a)))
    if clockwise % 90:  # FFmpeg keeps the size, and fills the corners with black
        resample = Image.Resampling.NEAREST if image.mode == "I;16" else Image.Resampling.BILINEAR
        return image.rotate(-clockwise, resample)
    if clockwise % 180:
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if d < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image


def _deep_png(bands: Sequence[Image.Image]) -> bytes:
    """A PNG of 16-bit colour, which Pillow cannot write."""
    width, height = bands[0].size
    samples = array("H", [0]) * (width * height * len(bands))
    for index, band in enumerate(bands):
        samples[index :: len(bands)] = array("H", band.tobytes("raw", "I;16B"))
    row = width * len(bands)
    unfiltered = (b"\0" + samples[at : at + row].tobytes() for at in range(0, len(samples), row))
    header = struct.pack(">IIBB3x", width, height, 16, _PNG_COLOUR_TYPES[len(bands)])
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(unfiltered), 1), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
        for chunk in chunks
    )
