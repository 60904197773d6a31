"""The files that gather all of `detect`'s entries."""

from argparse import Namespace

from roiserve_client._cli.entries import Entry, Output
from roiserve_client._cli.sources import Sources
from roiserve_client._coco import CocoResults, coco_results
from roiserve_client._errors import invalid
from roiserve_client._pages import Page
from roiserve_client._results import Model


def open_outputs(given: Namespace, sources: Sources, model: Model) -> list[Output]:
    """Those that the flags ask for. Each checks its path now, so that a fault costs no work."""
    if sources.clips and given.coco:
        raise invalid(f"--coco is for images, but {sources.clips[0]} is a video; use --json")
    outputs: list[Output] = []
    if results := coco_results(given.coco, given.annotations, sources.images, model):
        outputs.append(_CocoOutput(results))
    return outputs


class _CocoOutput:
    def __init__(self, results: CocoResults) -> None:
        self._results = results

    def add(self, entry: Entry) -> None:
        self._results.add(Page(entry.source, entry.page), entry.outcome)

    def finish(self) -> None:
        self._results.write()
