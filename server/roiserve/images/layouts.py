"""The layouts of samples that Pillow alone would misread, or refuse without a reason."""

import io
import re
import sys
from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from roiserve.core.errors import ImageError

GREYS = WHITE_IS_ZERO, BLACK_IS_ZERO = 0, 1
RGB = 2
PLANAR = 2
ALPHAS = (1, 2)
_SAMPLE_KINDS = {1: "unsigned", 2: "signed", 3: "float"}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?);16([BLN])")
_BIG_TIFF = 43


def tiff_tags(data: bytes) -> Mapping[int, Any] | None:
    """The tags of a TIFF's first image, or None if the file is no TIFF or they cannot be read."""
    if not data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return None
    try:
        header = data[: 16 if data[2] == _BIG_TIFF else 8]
        directory, file = TiffImagePlugin.ImageFileDirectory_v2(header), io.BytesIO(data)
        file.seek(directory.next)
        directory.load(file)
        tags = dict(directory)
    except Exception:  # Pillow raises many types
        return None
    is_whole = Tag.ImageWidth in tags and (Tag.StripOffsets in tags or Tag.TileOffsets in tags)
    return tags if is_whole else None


def check_samples(image: TiffImagePlugin.TiffImageFile) -> None:
    """Refuses samples that have no plain reading as colours, or that Pillow would misread."""
    if image.mode in ("I", "F"):
        raise ImageError("the image has signed, 32-bit or float samples, whose white is unknown")
    tags = image.tag_v2
    is_grey = tags.get(Tag.PhotometricInterpretation) in GREYS
    alphas = sum(kind in ALPHAS for kind in tags.get(Tag.ExtraSamples, ()))
    takes_first_band = is_grey and tags.get(Tag.SamplesPerPixel, 1) - alphas > 1
    takes_planes_for_bytes = (
        tags.get(Tag.PlanarConfiguration) == PLANAR
        and tags.get(Tag.Compression, 1) == 1
        and tags.get(Tag.BitsPerSample, (1,))[0] not in (1, 8)
    )
    loses_alpha = is_grey and alphas and tags.get(Tag.PlanarConfiguration) == PLANAR
    if takes_first_band or takes_planes_for_bytes or loses_alpha:
        raise unsupported_tiff(tags)


def has_deep_colour(image: Image.Image) -> bool:
    """Whether an image that has not been loaded yet has 16-bit colours, which Pillow cuts to 8."""
    parts = getattr(image, "tile", ())
    is_colour = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_colour and any(";16" in _raw_mode(part) for part in parts)


def load_low_bytes(image: ImageFile.ImageFile) -> Image.Image:
    """Loads each sample's low byte from a deep colour image, by giving it the other byte order."""
    if _raw_mode(image.tile[0]) == "LA;16B":  # read as four bytes, its second is the low one
        image.tile = [_with_raw_mode(part, "RGBA") for part in image.tile]
        return image.getchannel("G").convert("RGB")
    parts = []
    for part in image.tile:
        if match := _DEEP_COLOUR.fullmatch(_raw_mode(part)):
            is_little = match[2] == "L" or (match[2] == "N" and sys.byteorder == "little")
            parts.append(_with_raw_mode(part, f"{match[1]};16{'B' if is_little else 'L'}"))
        else:  # the high byte again, which gives the right tones in coarser steps
            parts.append(part)
    image.tile = parts
    image.load()
    return image


def unsupported_tiff(tags: Mapping[int, Any]) -> ImageError:
    """The error for a sound TIFF that we cannot read. A tag may hold a caller's text."""

    def first(tag: int) -> int:
        value = tags.get(tag, 1)
        value = value[0] if isinstance(value, tuple) and value else value
        return value if isinstance(value, int) else 0

    if (compression := first(Tag.Compression)) not in TiffImagePlugin.COMPRESSION_INFO:
        return ImageError(
            f"the TIFF's compression ({compression}) is not supported; use LZW or Deflate"
        )
    bands, bits = first(Tag.SamplesPerPixel), first(Tag.BitsPerSample)
    kind = _SAMPLE_KINDS.get(first(Tag.SampleFormat), "unusual")
    return ImageError(
        f"the TIFF has {bands} {'band' if bands == 1 else 'bands'} of {bits}-bit {kind} samples, "
        f"in a layout that is not supported; save it as grey or RGB, with 8 or 16 unsigned bits"
    )


def _raw_mode(part: Any) -> str:
    return str(part.args if isinstance(part.args, str) else part.args[0])


def _with_raw_mode(part: Any, raw_mode: str) -> Any:
    return part._replace(
        args=raw_mode if isinstance(part.args, str) else (raw_mode, *part.args[1:])
    )
