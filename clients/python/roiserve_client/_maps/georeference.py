"""Takes shapes from a raster's pixels to WGS 84, as the geometries of RFC 7946."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import CRSError, RasterioError
from rasterio.io import DatasetReader
from rasterio.warp import transform, transform_geom

from roiserve_client._rasters.gdal import offline
from roiserve_common.compat import pairwise
from roiserve_common.errors import invalid

Point = tuple[float, float]
Polygon = Sequence[Sequence[Point]]
"""The outer ring, and then its holes."""
Geometry = dict[str, Any]

_WGS_84 = "EPSG:4326"  # rasterio puts the longitude first
_ABOUT_THE_ANTIMERIDIAN = "+proj=eqc +lon_0=180 +datum=WGS84"
_DECIMALS = 9  # a tenth of a millimetre, since a drone's pixels may be under a centimetre
_METRES_PER_DEGREE = 111_000
# A straight edge bends in degrees. It strays by about its length squared over eight Earth radii,
# which is a five-hundredth of a pixel when that square is this many metres times a pixel's side.
_BEND_METRES = 100_000
_GDAL_ERRORS = (CPLE_BaseError, CRSError, RasterioError)


class Georeference:
    """Where a raster lies on the Earth."""

    def __init__(self, dataset: DatasetReader) -> None:
        """Raises `Error` if the file does not say."""
        self._crs: CRS = dataset.crs
        self._affine = dataset.transform
        if (self._affine.is_identity or not self._crs) and (dataset.gcps[0] or dataset.rpcs):
            raise invalid(
                "it is placed only by control points or a sensor model, which --geojson does not "
                "follow. Rectify it first, with `gdalwarp`."
            )
        if not self._crs or self._affine.is_identity or self._affine.is_degenerate:
            lack = "no position in its coordinate system" if self._crs else "no coordinate system"
            raise invalid(
                f"it has {lack}, so --geojson cannot place its objects. Give it one with "
                f"`gdal_translate -a_srs ... -a_ullr ...`, or use --json for pixels."
            )
        try:
            x, y = self._in_crs(dataset.width / 2, dataset.height / 2)
            (longitude,), (latitude,) = transform(self._crs, _WGS_84, [x], [y])
            metres = _METRES_PER_DEGREE if self._crs.is_geographic else self._crs.units_factor[1]
        except _GDAL_ERRORS:
            longitude = latitude = math.nan
        if not (abs(longitude) <= 360 and abs(latitude) <= 90):
            raise invalid(
                "its coordinates do not convert to WGS 84, which GeoJSON needs. Check them with "
                "`gdalinfo`, or use --json for pixels."
            )
        pixel_metres = metres * math.sqrt(abs(self._affine.determinant))
        self._longest_edge = max(1, math.sqrt(_BEND_METRES / pixel_metres))

    def geometries(self, shapes: Sequence[Sequence[Polygon]]) -> list[Geometry]:
        """A Polygon or a MultiPolygon for each shape. GDAL cuts those at the antimeridian."""
        projected = [
            {
                "type": "MultiPolygon",
                "coordinates": [
                    [list(self._project(ring)) for ring in polygon] for polygon in shape
                ],
            }
            for shape in shapes
        ]
        try:
            with offline():
                moved = transform_geom(self._crs, _WGS_84, projected, precision=_DECIMALS)
                moved = list(map(_wrap_longitudes, moved))
        except _GDAL_ERRORS as error:
            raise invalid(f"an object's place does not convert to WGS 84: {error}") from None
        return [_geometry(list(_polygons(geometry))) for geometry in moved]

    def _project(self, ring: Sequence[Point]) -> Iterator[Point]:
        """The closed ring in the raster's coordinate system, with more points along long edges."""
        for (x1, y1), (x2, y2) in pairwise([*ring, ring[0]]):
            steps = math.ceil(math.hypot(x2 - x1, y2 - y1) / self._longest_edge)
            for step in range(steps):
                yield self._in_crs(x1 + (x2 - x1) * step / steps, y1 + (y2 - y1) * step / steps)
        yield self._in_crs(*ring[0])

    def _in_crs(self, column: float, row: float) -> Point:
        a, b, c, d, e, f = self._affine[:6]
        return a * column + b * row + c, d * column + e * row + f


def _polygons(geometry: Geometry) -> Iterator[Polygon]:
    """A cut may also leave lines and points, which are dropped."""
    if geometry["type"] == "Polygon":
        yield geometry["coordinates"]
    elif geometry["type"] == "MultiPolygon":
        yield from geometry["coordinates"]
    elif geometry["type"] == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _polygons(member)


def _wrap_longitudes(geometry: Geometry) -> Geometry:
    """Some rasters count longitude on past 180. GDAL wraps and cuts only a projected shape."""
    if all(abs(x) <= 180 for outer, *_ in _polygons(geometry) for x, _ in outer):
        return geometry
    projected = transform_geom(_WGS_84, _ABOUT_THE_ANTIMERIDIAN, geometry)
    return dict(transform_geom(_ABOUT_THE_ANTIMERIDIAN, _WGS_84, projected, precision=_DECIMALS))


def _geometry(polygons: list[Polygon]) -> Geometry:
    """By the right-hand rule, an outer ring runs anticlockwise, and a hole clockwise."""
    oriented = [
        [
            ring if _is_anticlockwise(ring) == (i == 0) else ring[::-1]
            for i, ring in enumerate(rings)
        ]
        for rings in polygons
    ]
    if len(oriented) == 1:
        return {"type": "Polygon", "coordinates": oriented[0]}
    return {"type": "MultiPolygon", "coordinates": oriented}


def _is_anticlockwise(ring: Sequence[Point]) -> bool:
    """The shoelace formula, about the first point, since a small ring's area would round away."""
    x0, y0 = ring[0]
    return (
        sum((x1 - x0) * (y2 - y0) - (x2 - x0) * (y1 - y0) for (x1, y1), (x2, y2) in pairwise(ring))
        > 0
    )
