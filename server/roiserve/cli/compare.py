"""`roiserve compare`"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Exit, Option

from roiserve.cli.options import (
    CaOption,
    CertOption,
    DeviceOption,
    JsonOption,
    KeyOption,
    TokenOption,
    draw_option,
    tell,
)
from roiserve.cli.process_setup import tune_process
from roiserve_client.cli.options import connect
from roiserve_common.image_files import find_images
from roiserve_common.progress import track_progress

if TYPE_CHECKING:
    from roiserve.cli.compare_sources import SideOptions
    from roiserve.comparison.predictions import Predictions
    from roiserve.comparison.summary import Comparison
    from roiserve.core.images import DecodeOptions

_CALLERS = 4
_COMPARING = "What counts"


class _Run(NamedTuple):
    sides: list[str]
    """Each in words."""
    min_score: float
    comparison: "Comparison"
    decode_options: "DecodeOptions"


def compare(
    a: Annotated[
        str,
        Argument(
            metavar="A",
            help="A model, a server as HOST:PORT or HOST:PORT/MODEL, or a .json file of answers.",
        ),
    ],
    b: Annotated[str, Argument(metavar="B", help="Another of these, which should agree with A.")],
    images: Annotated[list[Path], Argument(metavar="PHOTOS...", help="Photos or folders.")],
    as_json: JsonOption = False,
    draw: Annotated[
        Path | None,
        draw_option("Save the worst photos here, with A's boxes beside B's."),
    ] = None,
    loose: Annotated[
        bool,
        Option("--loose", help="Allow for a GPU's rounding.", rich_help_panel=_COMPARING),
    ] = False,
    boxes_only: Annotated[
        bool,
        Option("--boxes-only", help="Leave out masks and keypoints.", rich_help_panel=_COMPARING),
    ] = False,
    min_score: Annotated[
        float | None,
        Option(
            metavar="SCORE",
            min=0,
            max=1,
            help="Leave out objects that score less.",
            rich_help_panel=_COMPARING,
        ),
    ] = None,
    annotations: Annotated[
        Path | None,
        Option(help="The data set whose ids a COCO results file uses.", rich_help_panel=_COMPARING),
    ] = None,
    device: DeviceOption = "auto",
    token_file: TokenOption = None,
    ca_file: CaOption = None,
    cert_file: CertOption = None,
    key_file: KeyOption = None,
) -> None:
    """Tell whether two models, servers or recordings give the same answers.

    The status is 0 if they agree, and 1 if not.
    """
    from roiserve.cli.compare_sources import SideOptions, is_recording
    from roiserve.comparison import report
    from roiserve.comparison.side_by_side import prepare_folder
    from roiserve.comparison.summary import EXACT, LOOSE, Comparison

    tune_process()
    files = find_images(images, skip=[draw])
    if draw:
        prepare_folder(draw)
    options = SideOptions(
        device,
        min_score=min_score or 0.0,
        boxes_only=boxes_only,
        annotations=annotations,
        connect=lambda server: connect(server, token_file, ca_file, cert_file, key_file),
    )
    comparison = Comparison(LOOSE if loose else EXACT, may_lack_extras=is_recording(b))
    run = _run([a, b], files, options, comparison)
    if as_json:
        summary = {"a": run.sides[0], "b": run.sides[1], "min_score": run.min_score}
        print(json.dumps(summary | report.report_json(run.comparison), indent=2))
    else:
        _print(run)
    if draw:
        report.draw_worst_images(run.comparison, draw, run.decode_options)
    raise Exit(0 if run.comparison.agrees else 1)


def compare_and_report(expected: str, found: str, images: Sequence[Path]) -> "Comparison":
    """Compares a source's recording with its import, in float32 on the CPU, and reports."""
    from roiserve.cli.compare_sources import SideOptions
    from roiserve.comparison.summary import Comparison

    comparison = Comparison(may_lack_extras=True)  # an import drops a head only for --boxes-only
    run = _run([expected, found], images, SideOptions("cpu", "fp32"), comparison)
    _print(run._replace(sides=[Path(expected).stem, "the import"]))
    return run.comparison


def _run(
    names: list[str], images: Sequence[Path], options: "SideOptions", comparison: "Comparison"
) -> _Run:
    from roiserve.cli.compare_sources import decode_options_of, open_sides

    with ExitStack() as stack:
        sides, min_score = open_sides(names, images, options, stack)

        def ask_both(image: Path) -> "tuple[Path, list[Predictions | None]]":
            return image, [side.answer(image, min_score) for side in sides]

        callers = ThreadPoolExecutor(_CALLERS)
        stack.callback(callers.shutdown, cancel_futures=True)
        answered = track_progress(callers.map(ask_both, images), len(images), "Comparing")
        for image, (expected, found) in answered:
            if expected and found:
                if options.boxes_only:
                    expected, found = expected.boxes_only(), found.boxes_only()
                comparison.add(image, expected, found)
            elif expected or found:
                comparison.unanswered.append(image)
    return _Run(list(map(str, sides)), min_score, comparison, decode_options_of(sides))


def _print(run: _Run) -> None:
    from roiserve.comparison.report import report_lines

    tell(f"A is {run.sides[0]}.", f"B is {run.sides[1]}.")
    if run.min_score:
        tell(f"Only objects that score {run.min_score:g} or more are compared.")
    tell("", *report_lines(run.comparison))
