"""What `model.json` holds. docs/models.md describes each field."""

from roiserve.spec.common import FORMAT_VERSION, NEWEST_FORMAT_VERSION, Thresholds, faults_of
from roiserve.spec.darknet import DarknetSpec, FixedCanvas
from roiserve.spec.dpm import DpmSpec, NativeSize
from roiserve.spec.imported import ImportedSpec, Origin, PyramidBackbone
from roiserve.spec.two_stage import (
    BackboneSource,
    LightMasks,
    Preprocessing,
    Proposals,
    TrainedFamily,
    TrainedSpec,
)

ModelSpec = TrainedSpec | ImportedSpec | DarknetSpec | DpmSpec
AnyPreprocessing = Preprocessing | FixedCanvas | NativeSize

__all__ = [
    "FORMAT_VERSION",
    "NEWEST_FORMAT_VERSION",
    "AnyPreprocessing",
    "BackboneSource",
    "DarknetSpec",
    "DpmSpec",
    "ImportedSpec",
    "LightMasks",
    "ModelSpec",
    "Origin",
    "Preprocessing",
    "Proposals",
    "PyramidBackbone",
    "Thresholds",
    "TrainedFamily",
    "TrainedSpec",
    "faults_of",
]
