"""Maps a raster's bands, of any depth, to the 8-bit RGB that a model takes.

The server and the client share it, so that a scene looks the same whoever reads it. Faults raise
`ValueError`. NumPy is imported only where samples are handled, since the client does not need it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from typing_extensions import TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

Samples: TypeAlias = "NDArray[Any]"
"""[height, width, bands], or [height, width] for one band."""
Range = tuple[float, float]
"""The values that become black and white."""

_MAX_BAND = 65_535
_RGB = ("red", "green", "blue")
_MAX_SMALL_SHARE = 1 / 4  # of the range, which is what 14 bits in 16 use
_MIN_OUTLIERS, _OUTLIER_SHARE = 4, 1e-4
_MAX_TRANSLUCENT_SHARE = 0.1
_SAMPLES_PER_STRIP = 1 << 20


def parse_bands(value: str | Sequence[int]) -> tuple[int, ...]:
    """Band numbers, from a sequence or from text such as "3,2,1"."""
    numbers = _numbers(value, int)
    are_bands = all(
        isinstance(number, Integral) and 1 <= int(number) <= _MAX_BAND for number in numbers
    )
    if not (are_bands and len(numbers) in (1, 3)):
        raise ValueError(
            "bands must be three numbers for red, green and blue, such as 3,2,1, or one for grey; "
            "the first band is 1"
        )
    return tuple(map(int, numbers))


def parse_range(value: str | Sequence[float]) -> Range:
    """The black and white points, from a pair or from text such as "0,3000"."""
    numbers = _numbers(value, float)
    if len(numbers) == 2 and all(isinstance(number, Real) for number in numbers):
        low, high = map(float, numbers)
        if 0 < high - low < math.inf:
            return low, high
    raise ValueError("range must be the value of black and a higher one of white, such as 0,3000")


def _numbers(value: str | Sequence[float], kind: type) -> list[Any]:
    try:
        return list(map(kind, value.split(",", 3)) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return []


def pick_bands(colours: Sequence[str], requested: Sequence[int] = ()) -> tuple[int, ...]:
    """The one or three bands to show, from 1: those asked for, or else the evident ones.

    `colours` names each band as GDAL does: "red", "green", "blue", "alpha", or anything else.
    """
    count = f"{len(colours)} {'band' if len(colours) == 1 else 'bands'}"
    if requested and max(requested) > len(colours):
        raise ValueError(f"the image has {count}, and so no band {max(requested)}; set `bands`")
    if requested:
        return tuple(requested)
    if all(colour in colours for colour in _RGB):
        return tuple(1 + colours.index(colour) for colour in _RGB)
    opaque = tuple(number for number, colour in enumerate(colours, 1) if colour != "alpha")
    if len(opaque) not in (1, 3, 4):
        raise ValueError(
            f"the image has {count}, and does not say which are red, green and blue; "
            f"pick three or one with `bands`"
        )
    return opaque[:3]


def check_sample_type(kind: str, bits: int, requested: Range | None) -> None:
    """Refuses samples that the range, or the lack of one, cannot map. `kind` is NumPy's letter."""
    names = {"u": "unsigned", "i": "signed", "f": "float"}
    samples = f"the image has {bits}-bit {names.get(kind, 'complex')} samples"
    if kind not in names:
        raise ValueError(f"{samples}, which are not supported; save their magnitude")
    if requested is None and (kind != "u" or bits > 16):
        raise ValueError(f"{samples}, whose white is unknown; give black and white with `range`")
    # Such as a JPEG that is sent to a model of 16-bit or float scenes, and would come out flat.
    if (
        requested
        and kind == "u"
        and bits <= 8
        and (requested[1] > 256 or requested[1] - requested[0] < 1.5)
    ):
        raise ValueError(
            f"{samples}, which a range of {requested[0]:g} to {requested[1]:g} does not suit; "
            f"to take them as they are, set `range` to 0,{(1 << bits) - 1}"
        )


def automatic_range(samples: Samples, bits: int, no_data: float | None = None) -> Range:
    """The whole range of unsigned samples, or the part that deep ones use, if that is small.

    Sensors store 10 to 14 bits, or temperatures, in 16, which would be almost flat.
    """
    return scene_range([samples], bits, no_data)


def scene_range(parts: Iterable[Samples], bits: int, no_data: float | None = None) -> Range:
    """The `automatic_range` of all the parts together. With 8 bits or fewer, none is read."""
    import numpy as np

    if bits > 8:
        counts = np.zeros(1 << 16, np.int64)
        for samples in parts:
            for rows in strips(samples):
                counts += np.bincount(samples[rows].ravel(), minlength=len(counts))
        counts[np.arange(len(counts)) == no_data] = 0
        if len(used := np.flatnonzero(counts)):
            for low, high in ((used[0], used[-1]), _without_outliers(counts)):
                if 0 < high - low < _MAX_SMALL_SHARE * (1 << bits):
                    return float(low), float(high)
    return 0.0, (1 << bits) - 1.0


def _without_outliers(counts: Samples) -> tuple[int, int]:
    """A histogram's range, but for a sensor's few dead or hot pixels."""
    below = counts.cumsum()
    outliers = min(_MIN_OUTLIERS + _OUTLIER_SHARE * below[-1], below[-1] // 100)
    return int(below.searchsorted(outliers, "right")), int(below.searchsorted(below[-1] - outliers))


def to_eight_bits(samples: Samples, range: Range, no_data: float | None = None) -> Samples:
    """Samples as uint8, in the same shape. NaN is black, and so is `no_data` in deep samples.

    With 8 bits, the value of `no_data` is also a real colour, such as a white roof's.
    """
    import numpy as np

    low, high = range
    if samples.dtype == np.uint8 and range == (0, 255):
        return samples

    def scaled(values: Samples) -> Samples:
        with np.errstate(all="ignore"):
            levels = np.rint((values.astype(np.float64) - low) * 255 / (high - low))
            if no_data is not None and samples.itemsize > 1:
                levels[values == no_data] = 0
        return np.asarray(np.nan_to_num(levels.clip(0, 255)), np.uint8)

    has_few_values = samples.dtype.kind == "u" and samples.itemsize <= 2
    convert = scaled(np.arange(1 << 8 * samples.itemsize)).take if has_few_values else scaled
    result = np.empty(samples.shape, np.uint8)
    for rows in strips(samples):
        result[rows] = convert(samples[rows])
    return result


def is_transparency(alpha: Samples, bits: int, is_georeferenced: bool) -> bool:
    """Whether a band that is marked as alpha is one. Many writers mark any fourth band so.

    A map's transparency is all or nothing, but for its edges. A sensor's band has many levels.
    """
    opaque = (1 << bits) - 1
    if alpha.dtype.kind != "u" or (bits > 8 and alpha.max() < _MAX_SMALL_SHARE * opaque):
        return False
    if not is_georeferenced:
        return True
    translucent = sum(((alpha[rows] > 0) & (alpha[rows] < opaque)).sum() for rows in strips(alpha))
    return bool(translucent <= _MAX_TRANSLUCENT_SHARE * alpha.size)


def strips(samples: Samples) -> Iterator[slice]:
    """Slices of whole rows. Working on one at a time keeps NumPy's copies small."""
    rows = max(1, _SAMPLES_PER_STRIP // math.prod(samples.shape[1:]))
    return (slice(top, top + rows) for top in range(0, len(samples), rows))
