"""Frozen batch normalisation, whose epsilon and statistics a file may not hold."""

import json

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import detection

from roiserve.core.errors import ModelError
from testing.checkpoints import DETECTRON2, changed, import_saved, state_dict
from testing.seeded import even_out_levels
from testing.source_models import (
    SMALL,
    SMALL_FLAGS,
    assert_matches_torchvision,
    torchvision_model,
)


@pytest.fixture(scope="module")
def tuned_from_coco():
    """The ResNet-50 under torchvision's first COCO models, as torchvision runs it there."""
    model = torchvision_model("resnet50", **SMALL)
    trunk = load_file(hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors"))
    assert not model.backbone.body.load_state_dict(trunk, strict=False).missing_keys
    detection._utils.overwrite_eps(model, 0.0)
    even_out_levels(model.backbone)
    return model


@pytest.mark.hub
def test_a_frozen_resnet_50_is_guessed_to_have_no_epsilon(tmp_path, caplog, tuned_from_coco):
    _, printed = import_saved(tmp_path, tuned_from_coco.state_dict(), *SMALL_FLAGS)
    assert "guessed  --epsilon 0\n" in printed
    assert "the epsilon changes this model's answers" in caplog.text
    assert_matches_torchvision(tmp_path / "out", tuned_from_coco)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("change", "flags", "line"),
    [
        ({}, ["--epsilon=1e-5"], "given    --epsilon 1e-05"),
        ({"bn1.num_batches_tracked": torch.tensor(9)}, [], "guessed  --epsilon 1e-05"),
        ({"bn1.running_var": torch.zeros(64)}, [], "guessed  --epsilon 1e-05"),
    ],
)
def test_where_the_epsilon_is_not_in_doubt(tmp_path, caplog, tuned_from_coco, change, flags, line):
    change = {f"backbone.body.{key}": value for key, value in change.items()}
    assert line in import_saved(tmp_path, tuned_from_coco.state_dict() | change, *flags)[1]
    assert "epsilon" not in caplog.text


@pytest.mark.hub
def test_an_epsilon_that_does_not_matter_gets_no_warning(tmp_path, caplog, tuned_from_coco):
    weights = {
        key: value + 1 if key.endswith("running_var") else value
        for key, value in tuned_from_coco.state_dict().items()
    }
    assert "guessed  --epsilon 0\n" in import_saved(tmp_path, weights)[1]
    assert "epsilon changes" not in caplog.text


def stored_weights(folder, weights, config=None):
    folder.mkdir()
    if config:
        config = changed(config, "MODEL.ROI_HEADS.NUM_CLASSES", 2)
        (folder / "config.yaml").write_text(json.dumps(config))
    fields, _ = import_saved(folder, weights)
    (file,) = (folder / "out").glob("*.safetensors")
    return fields["backbone"]["norm_groups"], hash(file.read_bytes())


@pytest.mark.slow
def test_detectron2s_frozen_norms_may_have_no_statistics(tmp_path):
    bare = {key: value for key, value in state_dict("detectron2").items() if "running" not in key}
    filled = bare | {
        key.replace("weight", name): torch.full_like(value, number)
        for key, value in bare.items()
        if key.endswith("norm.weight")
        for name, number in (("running_mean", 0), ("running_var", 1))
    }
    expected = stored_weights(tmp_path / "filled", filled)
    assert stored_weights(tmp_path / "guessed", bare) == expected
    assert stored_weights(tmp_path / "read", bare, DETECTRON2) == expected
    group_norm = changed(DETECTRON2, "MODEL.RESNETS.NORM", "GN")
    assert stored_weights(tmp_path / "groups", bare, group_norm)[0] == 32
    with pytest.raises(ModelError, match="for other weights"):
        stored_weights(tmp_path / "batch", bare, changed(DETECTRON2, "MODEL.RESNETS.NORM", "BN"))
