"""`roiserve compare`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from roiserve.cli.options import (
    CaOption,
    CertOption,
    DeviceOption,
    JsonOption,
    KeyOption,
    TokenOption,
    draw_option,
)
from roiserve.cli.process_setup import tune_process
from roiserve_client.cli.options import connect
from roiserve_common.image_files import find_images

_COMPARING = "What counts"


def compare(
    a: Annotated[
        str,
        Argument(
            metavar="A",
            help="A model, a server as HOST:PORT or HOST:PORT/MODEL, or a .json file of answers.",
        ),
    ],
    b: Annotated[str, Argument(metavar="B", help="Another of these, which should agree with A.")],
    images: Annotated[list[Path], Argument(metavar="PHOTOS", help="Photos or folders.")],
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
    from roiserve.cli.compare_runner import SideOptions, is_recording, run_comparison
    from roiserve.comparison.report import draw_worst_images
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
    run = run_comparison([a, b], files, options, comparison)
    (run.print_json if as_json else run.print_text)()
    if draw:
        draw_worst_images(comparison, draw, run.decode_options)
    raise Exit(0 if comparison.agrees else 1)
