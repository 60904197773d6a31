import shutil

import pytest

from roiserve.core.errors import DataError
from roiserve.tuning.ground_truth import BOXES, from_labels, labelled_classes
from roiserve.tuning.samples import read_halves
from testing import seeded
from testing.specs import LABELS
from testing.squares import write_squares


def write_photos(folder, count):
    for seed in range(count):
        seeded.photo(64, 48, seed).save(folder / f"{seed}.png")


def test_no_photo_is_in_both_halves_even_under_two_names(tmp_path, spec, caplog):
    write_photos(tmp_path, 20)
    for seed in range(20):
        shutil.copy(tmp_path / f"{seed}.png", tmp_path / f"copy of {seed}.png")
    (tmp_path / "broken.jpg").write_bytes(b"not an image")
    first, second = ({x.path.read_bytes() for x in half} for half in read_halves(tmp_path, spec))
    assert (len(first), len(second), len(first | second)) == (10, 10, 20)
    assert "broken.jpg: left out" in caplog.text


def test_too_few_photos_are_refused(tmp_path, spec):
    write_photos(tmp_path, 19)
    with pytest.raises(DataError, match=r"has 19 different photos .* too few to tell"):
        read_halves(tmp_path, spec)


def test_labels_are_used_and_the_test_split_is_left_alone(tmp_path, spec):
    first, second = read_halves(write_squares(tmp_path, train=22, test=5), spec)
    assert {x.path.stem for x in first + second} == {f"train{index}" for index in range(22)}
    assert labelled_classes(first + second, BOXES) == set(LABELS)
    assert labelled_classes(first + second, "masks") == set()


def test_damaged_labels_are_not_taken_for_none(tmp_path, spec):
    write_photos(tmp_path, 20)
    (tmp_path / "annotations.json").write_text('{"images": [{"id": 1, "file_name": "0.png"')
    with pytest.raises(DataError, match=r"annotations\.json"):
        read_halves(tmp_path, spec)


def test_a_tile_has_the_objects_that_lie_in_it_in_its_own_frame(tmp_path, spec):
    spec = spec.model_copy(update={"tile": 128})
    first, second = read_halves(write_squares(tmp_path, train=22), spec)
    assert not {x.path for x in first} & {x.path for x in second}
    truths = [(x, from_labels(x, BOXES, LABELS)) for x in first if x.crop.x1 and x.crop.y1]
    assert any(truth.objects for _, truth in truths)
    assert any(truth.ignored for _, truth in truths)
    for sample, truth in truths:
        pixels = sample.decode(spec.preprocessing.sizing).pixels
        for x1, y1, x2, y2 in (map(int, det.box) for det in truth.objects):
            inside = pixels[y1 + 3 : y2 - 3, x1 + 3 : x2 - 3].astype(int)
            assert (inside.max(2) - inside.min(2)).min() > 80  # coloured, and not the grey ground
