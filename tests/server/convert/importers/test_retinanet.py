"""torchvision's RetinaNet, as it and DeepForest save it."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models.detection import RetinaNet, backbone_utils, retinanet
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import roiserve
from roiserve.convert.importers.labels import choose_labels_by_number
from roiserve.convert.importers.rcnn.configs import deepforest
from roiserve.convert.importers.rcnn.settings import ImportOptions, ImportSettings
from roiserve.convert.importers.rcnn.sources.detectron2 import Detectron2
from roiserve.core.errors import ModelError
from roiserve.models.two_stage.detector import RoiPredictions
from roiserve.spec.coco import COCO_IDS, COCO_NAMES
from roiserve.store.folder import open_folder
from testing.peers import seeding
from testing.server_process import roiserve_here
from testing.source_models import assert_matches_torchvision, photo

SIDES = ("--short-side=160", "--long-side=256")
DEEPFOREST = {"nms_thresh": 0.05, "score_thresh": 0.1}


def seeded_retinanet(classes, is_v2=False, **settings):
    backbone = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(512 if is_v2 else 256, 256),
    )
    norm = (lambda width: nn.GroupNorm(32, width)) if is_v2 else None
    head = retinanet.RetinaNetHead(256, 9, classes, norm)
    model = RetinaNet(backbone, classes, min_size=160, max_size=256, head=head, **settings)
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    gains = {key: 0.3 if is_v2 else 2 for key in shapes if re.search("(logits|reg).weight", key)}
    weights = seeding.seeded_weights(shapes, {}, gains=gains)
    model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("is_v2", [False, True])
def test_a_state_dict(tmp_path, is_v2):
    model = seeded_retinanet(3, is_v2)
    weights = model.state_dict()
    if not is_v2:  # as torchvision 0.12 spelt them
        old_name = lambda match: f"_head.conv.{2 * int(match[1])}"  # noqa: E731
        weights = {re.sub(r"_head\.conv\.(\d)\.0", old_name, key): x for key, x in weights.items()}
    torch.save(weights, tmp_path / "x.pth")
    photo(200, 300).save(tmp_path / "mine.jpg")
    flags = ("--out", tmp_path / "out", "--check", tmp_path / "mine.jpg", *SIDES)
    assert "They agree" in roiserve_here("import", tmp_path / "x.pth", *flags)
    spec = assert_matches_torchvision(tmp_path / "out", model)
    assert (spec.labels, spec.category_ids) == (("0", "1", "2"), (0, 1, 2))


@pytest.mark.slow
def test_a_live_model_brings_its_own_settings(tmp_path):
    model = seeded_retinanet(3, topk_candidates=40, nms_thresh=0.3, detections_per_img=50)
    model.box_coder.weights = (2, 2, 1, 3)
    model.head.classification_head.cls_logits.bias.data[::3] = -20  # as a background's becomes
    roiserve.import_torchvision(model, tmp_path / "out", ["cat", "dog"])
    assert (tmp_path / "out/weights.safetensors").exists()
    assert assert_matches_torchvision(tmp_path / "out", model).category_ids == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("saver", ["hub", "trainer"])
def test_deepforests_files_bring_their_thresholds_and_labels(tmp_path, saver):
    model, labels = seeded_retinanet(2, **DEEPFOREST), {"Dead": 1, "Alive": 0}
    if saver == "hub":
        save_file(model.state_dict(), file := tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(DEEPFOREST | {"label_dict": labels}))
    else:
        weights = {f"model.{key}": value for key, value in model.state_dict().items()}
        saved = {"hyper_parameters": {"config": DEEPFOREST}, "label_dict": labels}
        torch.save(saved | {"state_dict": weights}, file := tmp_path / "last.ckpt")
    roiserve_here("import", file, "--out", tmp_path / "out", *SIDES)
    assert assert_matches_torchvision(tmp_path / "out", model).labels == ("Alive", "Dead")


@pytest.mark.slow
def test_another_programs_config_json_is_not_taken_for_deepforests(tmp_path):
    torch.save(seeded_retinanet(2).state_dict(), tmp_path / "x.pth")
    (tmp_path / "config.json").write_text('{"nms_thresh": 0.9}')
    roiserve_here("import", tmp_path / "x.pth", "--out", tmp_path / "out")
    assert open_folder(str(tmp_path / "out")).spec.thresholds.iou_threshold == 0.5
    with pytest.raises(ModelError, match="not DeepForest's"):
        roiserve_here(
            "import", tmp_path / "x.pth", tmp_path / "config.json", "--out", tmp_path / "b"
        )


def omegaconf(value):
    """The state of OmegaConf's nodes, which is what the importer makes of them."""
    if isinstance(value, dict):
        return {"_content": {key: omegaconf(inner) for key, inner in value.items()}}
    return {"_val": value}


@pytest.mark.parametrize(
    ("hyperparameters", "expected"),
    [
        ({"config_file": "deepforest_config.yml"}, [0.05, 0.1, None]),
        ({"config": omegaconf({"nms_thresh": 0.2, "score_thresh": 0.3})}, [0.2, 0.3, None]),
        ({"config": DEEPFOREST | {"retinanet": {"score_thresh": 0.4}}}, [0.05, 0.4, None]),
        ({"config": DEEPFOREST | {"model": {"name": "weecology/a-model"}}}, [0.05, 0.1, 1e-5]),
    ],
)
def test_each_version_of_deepforests_trainer(hyperparameters, expected):
    checkpoint = {"hyper_parameters": hyperparameters | {"label_dict": {"Tree": 0}}}
    assert deepforest.read_config(checkpoint, None, settings := ImportSettings(ImportOptions()))
    names = ("thresholds.iou_threshold", "thresholds.min_score", "epsilon")
    assert list(map(settings.peek, names)) == expected
    assert list(settings.class_names.values()) == [["Tree"]]


@pytest.mark.parametrize(
    ("rows", "given", "names", "numbers"),
    [
        (1, ["tree"], ("tree",), (0,)),
        (2, ["tree"], ("tree",), (1,)),
        (3, ["__background__", "a", "b"], ("a", "b"), (1, 2)),
        (2, None, ("0", "1"), (0, 1)),
        (91, COCO_NAMES, tuple(COCO_NAMES), tuple(COCO_IDS)),
    ],
)
def test_the_names_show_whether_row_zero_is_a_class(rows, given, names, numbers):
    labels = choose_labels_by_number(rows, given, {})
    assert (labels.names, labels.rows, labels.category_ids) == (names, numbers, numbers)


def test_detectron2s_towers_count_their_norms_and_relus():
    keys = [f"head.cls_subnet.{index}.weight" for index in (0, 1, 3, 4)]
    expected = [f"head.class_tower.{layer}.weight" for layer in ("0", "0.norm", "1", "1.norm")]
    assert list(Detectron2().rename_keys(keys).values()) == expected


@pytest.mark.parametrize("boxes_per_region", [1, 50])
def test_of_very_many_candidates_the_best_keep_their_boxes_and_labels(boxes_per_region):
    regions = RoiPredictions(torch.rand(2, 30, boxes_per_region, 4), torch.rand(2, 30, 50))
    every, few = regions.candidates(None, limit=1500), regions.candidates(None, limit=20)
    assert few.scores.shape == (2, 20)
    for image in range(2):
        best, order = every.scores[image].argsort()[-20:], few.scores[image].argsort()
        for all_rows, few_rows in zip(every, few, strict=True):
            assert torch.equal(all_rows[image, best], few_rows[image, order])
