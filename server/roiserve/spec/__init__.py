"""What `model.json` holds. docs/models.md describes each field."""

from roiserve.spec.backbone import BackboneSpec
from roiserve.spec.common import (
    BASE_FORMAT_VERSION,
    NEWEST_FORMAT_VERSION,
    TILES_AND_MASKS_FORMAT_VERSION,
    Thresholds,
    TuningSpec,
    describe_validation_error,
)
from roiserve.spec.conventions import Origin
from roiserve.spec.darknet import DarknetSpec, FixedCanvas
from roiserve.spec.dpm import DpmSpec, NativeSize
from roiserve.spec.imported import ImportedSpec
from roiserve.spec.rcnn import RcnnSpec
from roiserve.spec.retinanet import RetinaNetSpec
from roiserve.spec.two_stage import (
    BackboneSource,
    LightMaskHeadSpec,
    Preprocessing,
    SingleLevelRpnSpec,
    TrainedFamily,
    TrainedSpec,
)

ModelSpec = TrainedSpec | RcnnSpec | RetinaNetSpec | DarknetSpec | DpmSpec
AnyPreprocessing = Preprocessing | FixedCanvas | NativeSize

__all__ = [
    "BASE_FORMAT_VERSION",
    "NEWEST_FORMAT_VERSION",
    "TILES_AND_MASKS_FORMAT_VERSION",
    "AnyPreprocessing",
    "BackboneSource",
    "BackboneSpec",
    "DarknetSpec",
    "DpmSpec",
    "ImportedSpec",
    "LightMaskHeadSpec",
    "ModelSpec",
    "Origin",
    "Preprocessing",
    "RcnnSpec",
    "RetinaNetSpec",
    "SingleLevelRpnSpec",
    "Thresholds",
    "TrainedFamily",
    "TrainedSpec",
    "TuningSpec",
    "describe_validation_error",
]
