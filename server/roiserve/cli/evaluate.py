"""`roiserve eval`"""

import json
import sys
from pathlib import Path
from statistics import mean
from typing import Annotated

from typer import Argument

from roiserve.allocator import keep_freed_memory
from roiserve.cli.options import DeviceOption, JsonOption, Precision, PrecisionOption
from roiserve.errors import DataError
from roiserve.progress import with_progress


def evaluate(
    model: Annotated[str, Argument(help="A built-in name or a model folder.")],
    data: Annotated[Path, Argument(help="A Pascal VOC folder, with a test or val split.")],
    device: DeviceOption = "auto",
    precision: PrecisionOption = Precision.AUTO,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's average precision, by the VOC 2007 rule."""
    from roiserve.engines.pytorch import TorchEngine
    from roiserve.models.folder import load_model
    from roiserve.training.evaluation import average_precisions
    from roiserve.training.voc import TEST_SPLITS, TRAINING_SPLITS, listed_names, read_voc

    keep_freed_memory()
    photos = read_voc(data, TEST_SPLITS)
    if seen := set(listed_names(data, TEST_SPLITS)) & set(listed_names(data, TRAINING_SPLITS)):
        print(
            f"warning: {len(seen)} of these {len(photos)} photos are in the training split too, "
            f"so a model trained on {data} will score too high",
            file=sys.stderr,
        )
    engine = TorchEngine(load_model(model), device, precision)
    if not any(label in engine.spec.labels for photo in photos for label in photo.labels):
        raise DataError(f"{data} has none of {model}'s labels: {', '.join(engine.spec.labels)}")
    sizing = engine.spec.preprocessing.sizing
    answers = (engine.run([photo.decode(sizing)]).found[0] for photo in photos)
    by_class = average_precisions(photos, with_progress(answers, len(photos), "Evaluating"))
    if not by_class:
        raise DataError(f"every object in {data} is marked difficult, so none counts")

    overall = mean(by_class.values())
    if as_json:
        print(json.dumps({"photos": len(photos), "map": overall, "ap": by_class}, indent=2))
        return
    rows = [*by_class.items(), (f"mAP on {len(photos)} photos", overall)]
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(f"{name:{width}}  {value:5.1f}")
