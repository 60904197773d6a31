"""Imports a deformable part model."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from roiserve.convert.importers.dpm import opencv, voc_release5
from roiserve.convert.importers.dpm.star_model import assemble
from roiserve.core.errors import ModelError
from roiserve.models.dpm.detector import DpmDetector
from roiserve.spec import DpmSpec, describe_validation_error

READERS = {".xml": opencv.read, ".mat": voc_release5.read}


def from_dpm(path: Path, labels: Sequence[str] | None) -> tuple[DpmSpec, DpmDetector]:
    try:
        return assemble(READERS[path.suffix.lower()](path), labels)
    except ValidationError as error:
        raise ModelError(f"cannot import {path}. {describe_validation_error(error)}") from None
    except ModelError as error:
        raise ModelError(f"cannot import {path}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"cannot import {path}: its fields do not fit together ({error})"
        ) from None
