import pytest
from typer.testing import CliRunner

from roiserve.cli.main import app
from roiserve.core.errors import DataError, ModelError
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.store.folder import load_model
from roiserve.training.finetune import load_pretrained
from roiserve.tuning import candidates, samples, search, timing, tuner
from testing import seeded, source_models
from testing.environment import ON_X86
from testing.exports import export_in_this_process
from testing.server_process import roiserve, roiserve_here, running_server
from testing.squares import write_squares

pytestmark = [pytest.mark.usefixtures("seeded_hub"), pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def short_search():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "_SCALES", (2 / 3,))
        patch.setattr(candidates, "_PROPOSAL_COUNTS", (20,))
        patch.setattr(search, "levels_to_try", lambda spec: candidates.levels_to_try(spec)[::5])
        patch.setattr(timing, "_SAMPLES", 1)
        patch.setattr(tuner, "_CALIBRATION_SAMPLES", 3)
        patch.setattr(samples, "MIN_PHOTOS", 6)
        patch.setattr(tuner, "MIN_OBJECTS", 5)
        patch.setattr(tuner, "_MIN_AP", 1)  # seeded heads jitter
        yield


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(6):
        seeded.photo(128, 96, seed).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def tuned(folder_of, photos, tmp_path_factory):
    """With so large a budget, every setting is within it."""
    out = tmp_path_factory.mktemp("tuned") / "fast"
    flags = ("--out", out, "--max-loss=200", "--device=cpu")
    return out, roiserve_here("tune", folder_of("whole"), photos, *flags)


def test_it_writes_the_fastest_settings_and_says_what_they_miss(tuned):
    folder, printed = tuned
    spec = load_model(str(folder)).spec
    assert spec.preprocessing.short_side < 96
    assert (spec.backbone.first_map, spec.tuning.max_loss) == (2, 200)
    (row,) = (line for line in printed.splitlines() if line.endswith("chosen"))
    assert f"{spec.tuning.loss:.1f}" in row.split()
    for words in ("budget |", "own answers", "Objects under about", "in an image of 128 by 96"):
        assert words in " ".join(printed.split())
    assert (folder / "tuning.txt").read_text() in printed


def test_both_engines_serve_it_alike(tuned, monkeypatch):
    export_in_this_process(monkeypatch)
    folder, photo = str(tuned[0]), seeded.photo(128, 96, 30)
    engines = [open_engine(folder, "cpu", PlanOptions(x, "fp32")) for x in ("torch", "onnxruntime")]
    in_torch, in_onnx = (source_models.answers_of(engine, photo)[0] for engine in engines)
    source_models.assert_agree(in_onnx, in_torch, engines[0].spec, at_least=2)


def test_a_server_lists_it_as_tuned_in_the_precision_that_was_confirmed(tuned):
    with running_server(tuned[0], "--device=cpu") as server:
        table = roiserve("models", f"--server={server.address}").stdout
    assert f"tuned, PyTorch in {'int8' if ON_X86 else ''}" in table


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_trained_family_is_tuned(model_folder, photos, tmp_path, device):
    flags = ("--out", tmp_path / "out", "--max-loss=200", f"--device={device}")
    printed = roiserve_here("tune", model_folder, photos, *flags)
    assert load_model(str(tmp_path / "out")).spec.preprocessing.short_side < 96
    with pytest.raises(DataError, match="start from its original"):
        load_pretrained(str(tmp_path / "out"), None)
    assert ("fp16" in printed) == (device == "cuda")


@pytest.mark.gpu
def test_masks_and_keypoints_are_tuned_on_a_gpu(folder_of, photos, tmp_path):
    flags = ("--out", tmp_path / "out", "--max-loss=200", "--device=cuda")
    assert "fp16" in roiserve_here("tune", folder_of("whole"), photos, *flags)
    assert load_model(str(tmp_path / "out")).spec.backbone.first_map == 2


def test_too_few_objects_are_refused_and_nothing_is_written(folder_of, tmp_path):
    squares = write_squares(tmp_path / "squares", train=8)
    with pytest.raises(DataError, match=r"hold [34] objects, which is too few"):
        roiserve_here("tune", folder_of("whole"), squares, "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["squares"]


def test_labels_that_the_model_does_not_fit_are_refused(folder_of, tmp_path):
    squares = write_squares(tmp_path / "squares", train=12)
    with pytest.raises(DataError, match=r"an AP of only 0\.\d against the labels"):
        roiserve_here("tune", folder_of("whole"), squares, "--out", tmp_path / "out")


def test_a_tuned_model_is_not_calibrated_again(tuned, photos, tmp_path):
    with pytest.raises(ModelError, match="part of its tuning"):
        roiserve_here("import", tuned[0], "--calibrate", photos, "--out", tmp_path / "out")


def test_what_cannot_be_tuned_is_refused(tuned, folder_of, photos, tmp_path):
    for model, cause in ((tuned[0], "already tuned"), (folder_of("yolo"), "no proposals")):
        with pytest.raises(ModelError, match=cause):
            roiserve_here("tune", model, photos, "--out", tmp_path / "out")
    for budget in ("nan", "-1"):
        arguments = ["tune", "rfcn-voc", str(photos), "--out=out", f"--max-loss={budget}"]
        assert "a number from 0 up" in CliRunner().invoke(app, arguments).output
