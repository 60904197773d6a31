"""`roiserve tune`"""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from roiserve.cli.options import DeviceOption, OutOption, announce_folder, print_lines
from roiserve.cli.process_setup import tune_process
from roiserve.core.errors import ModelError


def tune(
    model: Annotated[str, Argument(metavar="MODEL", help="A built-in name or a model folder.")],
    photos: Annotated[
        Path,
        Argument(metavar="PHOTOS", help="Photos like those that it will see, labelled or not."),
    ],
    out: OutOption,
    max_loss: Annotated[
        float, Option(metavar="X", help="The points of AP that it may lose, out of 100.")
    ] = 1.0,
    device: DeviceOption = "auto",
) -> None:
    """Find a model's fastest settings whose answers stay within a budget.

    It chooses on one half of the photos, and confirms on the other.
    """
    if not (math.isfinite(max_loss) and max_loss >= 0):
        raise BadParameter("it must be a number from 0 up", param_hint="--max-loss")

    from roiserve.convert.importers.pretrained import resolve_pretrained
    from roiserve.engines.hardware import choose_device
    from roiserve.store.folder import TUNING_REPORT_FILE, open_folder
    from roiserve.system.files import atomic_folder
    from roiserve.tuning import tuner
    from roiserve.tuning.folders import load_tunable, save_tuned
    from roiserve.tuning.report import report_lines

    tune_process()
    with atomic_folder(out) as staging:
        original = load_tunable(open_folder(resolve_pretrained(model)))
        tuning = tuner.tune(original, choose_device(device), photos, max_loss)
        print_lines(*(report := report_lines(tuning)))
        if not tuning.has_gained:
            raise ModelError(
                f"nothing faster stays within a loss of {max_loss:g}, so no folder was written. "
                f"Serve {original.name} as it is, or raise --max-loss."
            )
        save_tuned(tuning, staging)
        (staging / TUNING_REPORT_FILE).write_text("\n".join(report), encoding="utf-8")
    announce_folder(out)
