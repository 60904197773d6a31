"""A model is a folder: `model.json`, its weights, and perhaps a calibration and an ONNX graph."""

import hashlib
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from roiserve.core.errors import ModelError
from roiserve.models.detector import Detector
from roiserve.models.families import FAMILIES
from roiserve.optimize.calibration import Calibration
from roiserve.spec import (
    NEWEST_FORMAT_VERSION,
    BackboneSource,
    ModelSpec,
    describe_validation_error,
)
from roiserve.store import calibration_file
from roiserve.store.calibration_file import CalibrationFile
from roiserve.store.checksums import load_tensors, save_tensors
from roiserve.store.hub import load_backbone
from roiserve.system.parsers import parse_json, read_bounded
from roiserve_common.files import write_atomically

_log = logging.getLogger(__name__)
SPEC_FILE = "model.json"
GRAPH_FILE = "model.onnx"
CALIBRATION_FILE = "calibration.safetensors"
TUNING_REPORT_FILE = "tuning.txt"
_HEADS_FILE, _WEIGHTS_FILE = "heads.safetensors", "weights.safetensors"
MODEL_FILES = (SPEC_FILE, GRAPH_FILE, CALIBRATION_FILE, _HEADS_FILE, _WEIGHTS_FILE)
_BUILT_IN = Path(__file__).parent / "built_in"


@dataclass(frozen=True)
class Model:
    """A model as it was loaded from its folder."""

    name: str
    spec: ModelSpec
    detector: Detector
    digest: str
    """The SHA-256 of its weights' file."""
    calibration: Calibration | None = None
    """The ranges for int8."""
    precisions: tuple[str, ...] = ()
    """Those below float32 that its calibration allows on a CPU."""


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder, and what its `model.json` says."""

    path: Path
    spec: ModelSpec
    alias: str = ""
    """The name that it is served under, if that is not the folder's."""

    @property
    def name(self) -> str:
        return self.alias or self.path.name

    @property
    def weights(self) -> Path:
        return self.path / (_HEADS_FILE if _hub_trunk(self.spec) else _WEIGHTS_FILE)

    @property
    def graph(self) -> Path:
        return self.path / GRAPH_FILE

    def load(self) -> Model:
        spec, build = self.spec, FAMILIES[self.spec.family].build
        with torch.device("meta"):  # a mistyped size must not take the memory that it asks for
            expected = _stored_weights(spec, build(spec))
        data, digest = read_with_digest(self.weights)
        try:
            stored = load_tensors(data)
        except ModelError as error:
            raise ModelError(f"cannot read {self.weights}: {error}") from error
        if mismatch := _shape_mismatch(stored, expected):
            raise ModelError(
                f"{self.weights} does not fit the labels and layers of {SPEC_FILE}: {mismatch}"
            )
        if damaged := next((name for name, t in stored.items() if not _is_finite(t)), None):
            raise ModelError(f"{self.weights} is damaged: {damaged} holds NaN or infinity")
        with torch.random.fork_rng(devices=[]):  # building draws weights, which are then replaced
            detector = build(spec)
        if source := _hub_trunk(spec):
            detector.set_submodule("backbone.trunk", load_backbone(source))
        detector.load_state_dict(stored, strict=False)
        if calibration := self._read_calibration(detector, digest):
            return Model(
                self.name, spec, detector, digest, calibration.ranges, calibration.precisions
            )
        return Model(self.name, spec, detector, digest)

    def _read_calibration(self, detector: Detector, digest: str) -> CalibrationFile | None:
        """Reads the folder's calibration. A bad one gets a warning, since it is optional."""
        path = self.path / CALIBRATION_FILE
        try:
            return calibration_file.parse(path.read_bytes(), self.spec, detector, digest)
        except FileNotFoundError:
            return None
        except (ModelError, OSError) as error:
            _log.warning("warning: not using %s: %s", path, error)
            return None

    def copy_to(self, folder: Path) -> None:
        for name in (*MODEL_FILES, TUNING_REPORT_FILE):
            if (self.path / name).exists():
                shutil.copyfile(self.path / name, folder / name)


def read_with_digest(path: Path) -> tuple[bytes, str]:
    """A file's bytes and SHA-256. It is not mapped, since it may be overwritten while served."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    return data, hashlib.sha256(data).hexdigest()


def open_folder(name_or_folder: str) -> ModelFolder:
    """Opens a built-in model by its name, or a folder, which gives the model its name."""
    path = find_folder(name_or_folder)
    return ModelFolder(path, _read_spec(path / SPEC_FILE))


def load_model(name_or_folder: str) -> Model:
    return open_folder(name_or_folder).load()


def save_model(path: Path, spec: ModelSpec, detector: Detector) -> None:
    """Writes a model folder. Heads on a hub backbone are stored in fp16, to be small."""
    path.mkdir(parents=True, exist_ok=True)
    weights = {
        name: (value.half() if _hub_trunk(spec) else value).cpu().contiguous()
        for name, value in _stored_weights(spec, detector).items()
    }
    write_atomically(ModelFolder(path, spec).weights, save_tensors(weights))
    save_spec(path, spec)


def save_spec(path: Path, spec: ModelSpec) -> None:
    write_atomically(path / SPEC_FILE, f"{spec.to_json()}\n".encode())


def _is_finite(tensor: Tensor) -> bool:
    """A finite sum proves it, and is far quicker. But a sum of finite values may overflow."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _stored_weights(spec: ModelSpec, detector: Detector) -> dict[str, Tensor]:
    """The weights that the folder stores: all but those of a trunk from the hub."""
    return {
        name: value
        for name, value in detector.state_dict().items()
        if not (_hub_trunk(spec) and name.startswith("backbone.trunk."))
    }


def _shape_mismatch(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name in sorted(expected.keys() | stored.keys()):
        expected_shape, shape = (
            list(t[name].shape) if name in t else "absent" for t in (expected, stored)
        )
        if shape != expected_shape:
            return f"{name} is {shape}, but should be {expected_shape}"
    return None


def _hub_trunk(spec: ModelSpec) -> BackboneSource | None:
    return FAMILIES[spec.family].hub_trunk(spec)


def built_in_names() -> list[str]:
    return sorted(path.parent.name for path in _BUILT_IN.glob(f"*/{SPEC_FILE}"))


def find_folder(name_or_folder: str) -> Path:
    built_in = built_in_names()
    if name_or_folder in built_in:
        return _BUILT_IN / name_or_folder
    folder = Path(os.path.abspath(name_or_folder))  # noqa: PTH100 - a link keeps its own name
    if not (folder / SPEC_FILE).is_file():
        hint = ". To serve a checkpoint, `roiserve import` it first" if folder.is_file() else ""
        raise ModelError(
            f"{name_or_folder} is neither a built-in model ({', '.join(built_in)}) "
            f"nor a folder with a {SPEC_FILE}{hint}"
        )
    return folder


def _read_spec(path: Path) -> ModelSpec:
    try:
        fields = parse_json(read_bounded(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} is not valid: it must hold one JSON object")
    version, family = fields.get("format_version"), str(fields.get("family"))
    if isinstance(version, int) and version > NEWEST_FORMAT_VERSION:
        raise ModelError(f"{path} has format version {version}, which needs a newer roiserve")
    if family not in FAMILIES:
        raise ModelError(f"{path} is not valid. family: {family} is none of {', '.join(FAMILIES)}")
    try:
        spec: ModelSpec = FAMILIES[family].spec.model_validate(fields)
        FAMILIES[family].validate(spec)
    except ModelError as error:
        raise ModelError(f"{path} is not valid. {error}") from None
    except ValidationError as error:
        raise ModelError(f"{path} is not valid. {describe_validation_error(error)}") from None
    return spec
