"""The file that `detect --geojson` writes. This module needs the `geo` extra."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from roiserve_client._maps.georeference import Georeference, Polygon
from roiserve_client._rasters.gdal import open_dataset
from roiserve_client._spare_paths import path_for_results
from roiserve_client.cli.entries import Entry
from roiserve_client.results import Detection, Result
from roiserve_common.errors import Error, invalid
from roiserve_common.files import atomic_write, require_writable

_SUFFIXES = (".geojson", ".json")
_OBJECTS_AT_ONCE = 256


class GeoJson:
    """A feature for each object of every map, by RFC 7946."""

    def __init__(self, path: Path, maps: Sequence[Path]) -> None:
        if path.is_file() and path.suffix.lower() not in _SUFFIXES:
            raise invalid(f"--geojson would overwrite {path}; name a .geojson file")
        require_writable(path)
        self._path = path
        self._georeferences = {file: _georeference(file) for file in maps}
        self._results: dict[Path, Result] = {}

    def add(self, entry: Entry) -> None:
        if isinstance(entry.outcome, Result):
            self._results[entry.source] = entry.outcome

    def finish(self) -> None:
        if not self._results:  # a run in which everything failed must not replace earlier results
            return
        path = path_for_results(self._path, len(self._results), len(self._georeferences))
        with atomic_write(path) as file:
            file.write(b'{"type":"FeatureCollection","features":[')
            for index, feature in enumerate(self._features()):
                text = json.dumps(feature, separators=(",", ":"), allow_nan=False)
                file.write((b",\n" if index else b"\n") + text.encode())
            file.write(b"\n]}\n")

    def _features(self) -> Iterator[dict[str, object]]:
        for source, result in self._results.items():
            name = str(source).encode(errors="replace").decode()  # a path need not be UTF-8
            for start in range(0, len(result.detections), _OBJECTS_AT_ONCE):
                some = result.detections[start : start + _OBJECTS_AT_ONCE]
                geometries = self._georeferences[source].geometries(list(map(_shape, some)))
                for detection, geometry in zip(some, geometries):
                    properties = {
                        "label": detection.label,
                        "score": round(detection.score, 6),
                        "file": name,
                    }
                    yield {"type": "Feature", "properties": properties, "geometry": geometry}


def _georeference(file: Path) -> Georeference:
    try:
        with open_dataset(file) as dataset:
            return Georeference(dataset)
    except Error as error:
        raise invalid(f"{file}: {error}") from None


def _shape(detection: Detection) -> Sequence[Polygon]:
    """Its mask's polygons, or else its box, which is widened if it has no area."""
    if detection.mask and (polygons := detection.mask.polygons()):
        return polygons
    x1, y1, x2, y2 = detection.box
    x2, y2 = max(x2, x1 + 0.1), max(y2, y1 + 0.1)
    return [[[(x1, y1), (x2, y1), (x2, y2), (x1, y2)]]]
