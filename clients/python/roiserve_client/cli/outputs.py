"""The files that `detect` writes, as its flags ask."""

from argparse import Namespace

from roiserve_client._coco import CocoResults, coco_results
from roiserve_client._pages import Page
from roiserve_client.cli.coco_dataset import CocoDataset
from roiserve_client.cli.crops import Crops
from roiserve_client.cli.drawings import Drawings
from roiserve_client.cli.entries import Entry, ImageOutput, Output
from roiserve_client.cli.sources import Sources
from roiserve_client.results import Model
from roiserve_common.errors import invalid


class Outputs:
    """Each checks its paths now, so that a fault costs no work."""

    def __init__(self, args: Namespace, sources: Sources, model: Model) -> None:
        _check_files(args, sources)
        self.entry_outputs: list[Output] = []
        self.image_outputs: list[ImageOutput] = []
        results = coco_results(
            args.coco, args.annotations, sources.images, model, one_page_each=bool(args.page)
        )
        if results:
            self.entry_outputs.append(_CocoOutput(results))
        if args.coco_dataset:
            dataset = CocoDataset(args.coco_dataset, sources, model)
            self.entry_outputs.append(dataset)
            self.image_outputs.append(dataset)
        if args.geojson:
            from roiserve_client.cli.geojson import GeoJson  # it needs an extra

            self.entry_outputs.append(GeoJson(args.geojson, sources.maps))
        self.drawings = Drawings(args.draw, sources) if args.draw else None
        if self.drawings:
            self.image_outputs.append(self.drawings)
        self.crops = Crops(args.crops, sources) if args.crops else None
        if self.crops:
            self.image_outputs.append(self.crops)


def _check_files(args: Namespace, sources: Sources) -> None:
    files = {"--coco": args.coco, "--coco-dataset": args.coco_dataset, "--geojson": args.geojson}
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
