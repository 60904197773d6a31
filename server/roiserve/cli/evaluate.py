"""`roiserve eval`"""

import logging
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from roiserve.cli.options import (
    SERVER,
    BandsOption,
    CaOption,
    CertOption,
    DataArgument,
    DeviceOption,
    JsonOption,
    KeyOption,
    RangeOption,
    TokenOption,
    decode_options,
    draw_option,
)
from roiserve.cli.process_setup import tune_process
from roiserve.core.errors import DataError
from roiserve.settings import RUNTIME_PANEL, EngineName, EngineOption, Precision, PrecisionOption
from roiserve_client.cli.options import connect

if TYPE_CHECKING:
    from roiserve.training.datasets import LabelledImage

_log = logging.getLogger(__name__)


def evaluate(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", help="A built-in name or a folder. With --server, a served name."
        ),
    ],
    data: DataArgument,
    as_json: JsonOption = False,
    draw: Annotated[
        Path | None,
        draw_option("Save the worst photos here, with their labels beside the predictions."),
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            min=0,
            help="Cut large photos into tiles of N pixels. 0 runs them whole.",
            rich_help_panel=RUNTIME_PANEL,
        ),
    ] = None,
    bands: BandsOption = None,
    sample_range: RangeOption = None,
    device: DeviceOption = "auto",
    engine: EngineOption = EngineName.AUTO,
    precision: PrecisionOption = Precision.AUTO,
    server: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Ask this server, in place of running the model.",
            rich_help_panel=SERVER,
        ),
    ] = None,
    token_file: TokenOption = None,
    ca_file: CaOption = None,
    cert_file: CertOption = None,
    key_file: KeyOption = None,
) -> None:
    """Measure a model's average precision, and find its best thresholds."""
    from roiserve.cli.eval_report import build_report, print_json, print_table, warn_of_low_recall
    from roiserve.cli.predictions import predict_locally, predict_on_server
    from roiserve.comparison.side_by_side import prepare_folder
    from roiserve.engines.factory import open_engine
    from roiserve.engines.plan import PlanOptions
    from roiserve.training.worst_images import draw_worst_images

    tune_process()
    decoding = decode_options(bands, sample_range)
    images = _images_to_score(data)
    if draw:
        prepare_folder(draw)
    if server:
        with connect(server, token_file, ca_file, cert_file, key_file) as client:
            results = predict_on_server(client, model, images, tile, decoding)
    else:
        options = PlanOptions(engine.value, precision.value, batch_size=1, graphs=False)
        results = predict_locally(open_engine(model, device, options), images, tile, decoding)
    if all((image.difficult | image.crowd).all() for image in results.images):
        raise DataError(f"every object in {data} is difficult or a crowd, so none counts")

    report = build_report(results)
    (print_json if as_json else print_table)(report)
    warn_of_low_recall(report)
    if draw:
        thresholds = defaultdict(lambda: report.default_threshold, report.best_thresholds)
        draw_worst_images(results.images, results.detections, thresholds, draw)


def _images_to_score(folder: Path) -> list["LabelledImage"]:
    from roiserve.training.datasets import read_dataset

    data = read_dataset(folder)
    splits = (data.test, data.val, data.train)
    images = next((split for split in splits if any(image.labels for image in split)), None)
    if not images:
        raise DataError(f"no photo in {folder} has a labelled object")
    if seen := {image.path for image in images} & {image.path for image in data.train}:
        _log.warning(
            "warning: %d of these %d photos are in the training split too, so a model trained on "
            "%s will score too high",
            *(len(seen), len(images), folder),
        )
    return images
