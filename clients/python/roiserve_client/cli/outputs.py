"""The files that `detect` writes, as its flags ask."""

from argparse import Namespace

from roiserve_client._coco import CocoResults, coco_results
from roiserve_client._pages import Page
from roiserve_client.cli.coco_dataset import CocoDataset
from roiserve_client.cli.crops import Crops
from roiserve_client.cli.drawing import Drawings
from roiserve_client.cli.entries import Entry, ImageOutput, Output
from roiserve_client.cli.sources import Sources
from roiserve_client.results import Model
from roiserve_common.errors import invalid


class Outputs:
    """Each checks its paths now, so that a fault costs no work."""

    def __init__(self, given: Namespace, sources: Sources, model: Model) -> None:
        _check_files(given, sources)
        self.of_entries: list[Output] = []
        self.of_pixels: list[ImageOutput] = []
        results = coco_results(
            given.coco, given.annotations, sources.images, model, one_page_each=bool(given.page)
        )
        if results:
            self.of_entries.append(_CocoOutput(results))
        if given.coco_dataset:
            dataset = CocoDataset(given.coco_dataset, sources, model)
            self.of_entries.append(dataset)
            self.of_pixels.append(dataset)
        if given.geojson:
            from roiserve_client.cli.geojson import GeoJson  # it needs an extra

            self.of_entries.append(GeoJson(given.geojson, sources.maps))
        self.drawings = Drawings(given.draw, sources) if given.draw else None
        if self.drawings:
            self.of_pixels.append(self.drawings)
        self.crops = Crops(given.crops, sources) if given.crops else None
        if self.crops:
            self.of_pixels.append(self.crops)


def _check_files(given: Namespace, sources: Sources) -> None:
    files = {"--coco": given.coco, "--coco-dataset": given.coco_dataset, "--geojson": given.geojson}
    files = {flag: path for flag, path in files.items() if path}
    if files and sources.clips:
        raise invalid(f"{min(files)} is for images, but {sources.clips[0]} is a video; use --json")
    if len({path.resolve() for path in files.values()}) < len(files):
        raise invalid(f"{' and '.join(files)} each need a file of their own")


class _CocoOutput:
    def __init__(self, results: CocoResults) -> None:
        self._results = results

    def add(self, entry: Entry) -> None:
        self._results.add(Page(entry.source, entry.page), entry.outcome)

    def finish(self) -> None:
        self._results.write()
