"""From a `model.json` to its network, whose weights are still to be loaded."""

from collections.abc import Callable

from roiserve.models.darknet import YoloDetector
from roiserve.models.detector import Detector
from roiserve.models.dpm import PartDetector
from roiserve.models.faster_rcnn import FullyConnectedHead
from roiserve.models.hub import load_backbone
from roiserve.models.mobilenet import MobileNet
from roiserve.models.neck import Neck
from roiserve.models.proposals import ProposalNetwork
from roiserve.models.pyramid import CONVENTIONS, Pyramid, PyramidBoxHead, PyramidProposalNetwork
from roiserve.models.refining import RefiningHead
from roiserve.models.resnet import ResNet
from roiserve.models.rfcn import DeformableHead, PositionSensitiveHead
from roiserve.models.spec import (
    DarknetSpec,
    DpmSpec,
    ImportedSpec,
    ModelSpec,
    TrainedFamily,
    TrainedSpec,
)
from roiserve.models.two_stage import Backbone, Suppression, TwoStageDetector

_HEADS: dict[TrainedFamily, Callable[[int, int, int], RefiningHead]] = {
    "rfcn": PositionSensitiveHead,
    "deformable-rfcn": DeformableHead,
    "faster-rcnn": FullyConnectedHead,
}
_CANDIDATES_A_BOX = 20
_MOST_CANDIDATES = 20_000


def build(spec: ModelSpec) -> Detector:
    match spec:
        case TrainedSpec():
            return build_trained(spec, load_backbone(spec.backbone) if spec.backbone else ResNet())
        case ImportedSpec():
            return build_imported(spec)
        case DarknetSpec():
            return YoloDetector(spec)
        case DpmSpec():
            return PartDetector(spec)


def build_trained(spec: TrainedSpec, trunk: ResNet) -> TwoStageDetector:
    return TwoStageDetector(
        backbone=Backbone(trunk, Neck()),
        proposals=ProposalNetwork(Neck.WIDTH, Neck.STRIDE, spec.proposals),
        roi_head=_HEADS[spec.family](Neck.WIDTH, Neck.STRIDE, len(spec.labels)),
        suppression=Suppression(spec.thresholds, _CANDIDATES_A_BOX * spec.thresholds.max_boxes),
    )


def build_imported(spec: ImportedSpec) -> TwoStageDetector:
    name, stride_in_1x1 = spec.backbone.trunk, spec.backbone.stride_in_1x1
    trunk = ResNet(name, stride_in_1x1=stride_in_1x1) if name.startswith("resnet") else MobileNet()
    # The sources suppress all that pass `min_score`. At 0.05, a proposal has at most 20 of those.
    min_side = CONVENTIONS[spec.origin].min_side_after_nms
    return TwoStageDetector(
        backbone=Backbone(trunk, Pyramid(trunk.widths, spec.backbone.strides)),
        proposals=PyramidProposalNetwork(spec),
        roi_head=PyramidBoxHead(spec),
        suppression=Suppression(spec.thresholds, _MOST_CANDIDATES, min_side),
    )
