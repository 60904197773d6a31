"""Loads the model that is to be tuned, and saves the tuned one."""

from pathlib import Path

from roiserve.core.errors import ModelError
from roiserve.optimize.calibration import quantisable_convolutions
from roiserve.spec import TuningSpec
from roiserve.store.calibration_file import LOWER_PRECISIONS, CalibrationFile, serialise
from roiserve.store.folder import (
    CALIBRATION_FILE,
    Model,
    ModelFolder,
    read_with_digest,
    save_model,
)
from roiserve.tuning.candidates import TunableSpec
from roiserve.tuning.tuner import Tuning
from roiserve_common.files import write_atomically


def load_tunable(folder: ModelFolder) -> Model:
    """Raises `ModelError` for a model that tuning can do nothing with."""
    if not isinstance(folder.spec, TunableSpec):
        raise ModelError(
            f"a {folder.spec.family} model has no proposals, pyramid or int8 form to tune"
        )
    if folder.spec.tuning:
        raise ModelError(
            f"{folder.name} is already tuned, and the losses would add up. Tune its original."
        )
    if folder.graph.exists() and not folder.weights.exists():
        raise ModelError(
            f"{folder.name} exists only as an ONNX graph, which cannot be changed. To make it "
            f"faster, import it again with --proposals or --short-side."
        )
    return folder.load()


def save_tuned(tuning: Tuning, folder: Path) -> None:
    """Writes an ordinary model folder, whose calibration allows the chosen precision alone."""
    model, precision = tuning.runner.plain_model(tuning.chosen), tuning.chosen.precision.name
    loss = round(tuning.confirmations[tuning.chosen].points, 2)
    allows_fp16 = tuning.runner.device.type != "cuda" or precision == "fp16"
    record = TuningSpec(max_loss=tuning.budget, loss=loss, allows_fp16=allows_fp16)
    spec = model.spec.model_copy(update={"tuning": record})
    save_model(folder, spec, model.detector)
    if precision in LOWER_PRECISIONS:
        ranges = model.calibration or {}
        float_layers = quantisable_convolutions(model.detector).keys() - ranges.keys()
        calibration = CalibrationFile(ranges, (precision,), float_layers)
        _, digest = read_with_digest(ModelFolder(folder, spec).weights)
        write_atomically(folder / CALIBRATION_FILE, serialise(calibration, spec, digest))
