"""Reading part models from OpenCV's and voc-release5's files."""

import pytest
import torch

from roiserve.convert.importers.dpm import voc_release5
from roiserve.core.errors import ModelError
from roiserve.store.folder import open_folder
from roiserve_ops import hog
from testing import dpm_files
from testing.server_process import roiserve_here


@pytest.fixture
def xml(tmp_path):
    return dpm_files.write_xml(tmp_path)


@pytest.fixture
def mat(tmp_path):
    return dpm_files.write_mat(tmp_path)


def run_import(file):
    roiserve_here("import", file, "--out", file.with_name("it"))
    return file.with_name("it")


def test_mirrored_features_are_the_mirrors_features():
    image = 255 * torch.rand(3, 32, 48)
    expected = hog(image, 8).flip(2)[voc_release5._FLIP_PERMUTATION[:-1]]
    torch.testing.assert_close(hog(image.flip(2), 8), expected)


def test_a_very_low_threshold_becomes_the_least_score(xml):
    xml.write_text(xml.read_text().replace("<ScoreThreshold>-0.5", "<ScoreThreshold>-10"))
    assert open_folder(str(run_import(xml))).spec.thresholds.min_score == 0.001


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</opencv_storage>", "", "is not XML"),
        ("Anchor>", "stages>", "has no <Anchor>"),
        ("<NumParts>2", "<NumParts>3", "do not add up"),
        ("<_>2 5</_>", "<_>2 9</_>", "outside its component's window"),
        ("<rows>6", "<rows>7", "do not fit together"),
        ("<SBin>8", "<SBin>x", "<SBin> must hold numbers"),
        ("<Interval>3", "<Interval>", "<Interval> must hold one number"),
        ("0.05 0.01", "nan 0.01", "costs are damaged"),
    ],
)
def test_a_damaged_file_is_explained(xml, old, new, cause):
    xml.write_text(xml.read_text().replace(old, new))
    with pytest.raises(ModelError, match=cause):
        run_import(xml)


def test_another_mat_file_is_explained(mat):
    mat.write_bytes(mat.read_bytes()[:3000])
    with pytest.raises(ModelError, match="damaged, or not a MATLAB file"):
        run_import(mat)
    dpm_files.save_mat(mat, {"model": {"rootfilters": 1}})
    with pytest.raises(ModelError, match="Earlier releases"):
        run_import(mat)
