"""A model is a folder: `model.json`, and the trained weights in `heads.safetensors`."""

import json
import os
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from roiserve.errors import ModelError
from roiserve.files import write_whole
from roiserve.models.detector import Model
from roiserve.models.hub import load_backbone
from roiserve.models.rfcn import build_rfcn
from roiserve.models.spec import FORMAT_VERSION, ModelSpec
from roiserve.models.two_stage import TwoStageDetector

SPEC_FILE = "model.json"
WEIGHTS_FILE = "heads.safetensors"
_BUILT_IN = Path(__file__).parent / "built_in"


def load_model(name_or_folder: str) -> Model:
    """Loads a built-in model by its name, or a folder, which gives the model its name."""
    folder = _find(name_or_folder)
    spec = _read_spec(folder / SPEC_FILE)
    detector = build_rfcn(spec, load_backbone(spec.backbone))
    _load_weights(detector, folder / WEIGHTS_FILE)
    return Model(folder.name, spec, detector)


def save_model(folder: Path, spec: ModelSpec, detector: TwoStageDetector) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    halves = {name: value.half().contiguous() for name, value in detector.trained_weights().items()}
    write_whole(folder / WEIGHTS_FILE, save(halves))
    write_whole(folder / SPEC_FILE, f"{spec.model_dump_json(indent=2)}\n".encode())


def _find(name_or_folder: str) -> Path:
    built_in = sorted(path.parent.name for path in _BUILT_IN.glob(f"*/{SPEC_FILE}"))
    if name_or_folder in built_in:
        return _BUILT_IN / name_or_folder
    folder = Path(os.path.abspath(name_or_folder))  # noqa: PTH100 - a link keeps its own name
    if not (folder / SPEC_FILE).is_file():
        raise ModelError(
            f"{name_or_folder} is neither a built-in model ({', '.join(built_in)}) "
            f"nor a folder with a {SPEC_FILE}"
        )
    return folder


def _read_spec(path: Path) -> ModelSpec:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(f"{path} has format version {version}, which needs a newer roiserve")
    try:
        return ModelSpec.model_validate(fields)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc'])) or 'top'}: {e['msg']}" for e in error.errors())
        raise ModelError(f"{path} is not valid. {'; '.join(faults)}") from None


def _load_weights(detector: TwoStageDetector, path: Path) -> None:
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    needed = detector.trained_weights()
    for name in sorted(needed.keys() | stored.keys()):
        wanted, found = (list(t[name].shape) if name in t else "absent" for t in (needed, stored))
        if found != wanted:
            raise ModelError(
                f"{path} does not fit the labels and anchors of {SPEC_FILE}: "
                f"{name} is {found}, but should be {wanted}"
            )
    detector.load_state_dict(stored, strict=False)
