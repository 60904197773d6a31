"""`detect` for photos and pages, several at a time."""

import sys
from contextlib import closing
from pathlib import Path

from roiserve_client._cli.entries import Entry, Pixels
from roiserve_client._cli.job import Job
from roiserve_client._cli.sources import STDIN, Sources
from roiserve_client._folders import Run, outcomes_in_order
from roiserve_client._pages import Page
from roiserve_client._results import Result

_CONCURRENCY, _DRAWING_CONCURRENCY = 16, 6  # a caller that draws holds a whole picture


def detect_stills(job: Job, sources: Sources) -> None:
    def detect(still: Page) -> Result:
        image: Path | bytes = sources.stdin if still.file == STDIN else still.file
        result = job.client.detect(image, **job.settings)
        job.save_images(Entry(still.file, result, still.number), Pixels(image))
        return result

    run = Run(sources.stills, progress=not sys.stdout.isatty())  # or the rows show the progress
    concurrency = _DRAWING_CONCURRENCY if job.saves_images else _CONCURRENCY
    with closing(outcomes_in_order(run, detect, concurrency)) as outcomes:
        for still, outcome in outcomes:
            job.record(Entry(still.file, outcome, still.number))
