import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from roiserve.core.instances import Detection
from roiserve.training.coco_eval import coco_box_ap
from roiserve.training.voc_eval import average_precisions
from testing.label_files import labelled_image


def test_both_rules_ignore_boxes_in_a_crowd():
    boxes = [[10, 10, 20, 20], [50, 50, 99, 99], [30, 0, 40, 9]]
    image = labelled_image(boxes, ("cat", "cat", "dog"), crowd=[1])
    answer = [Detection("cat", 0.9, (60, 60, 70, 70)), Detection("cat", 0.8, (10, 10, 20, 17.2))]
    assert average_precisions([image], [answer]) == {"cat": 100, "dog": 0}
    by_coco = coco_box_ap([image], [answer])  # an IoU of 0.72 passes 5 of the 10 thresholds
    assert by_coco == {"cat": pytest.approx((50, 100, 0)), "dog": (0, 0, 0)}
    assert coco_box_ap([image], [[]])["cat"] == (0, 0, 0)


def test_coco_precisions_match_one_run_of_the_library_on_all_classes():
    random, names = np.random.default_rng(0), ("a", "b", "c")
    images, answers, truths, guesses = [], [], [], []
    for image in range(12):
        boxes = random.uniform((0, 0, 50, 50), (40, 40, 99, 99), (2, 4)).astype(np.float32)
        classes = random.integers(3, size=2).tolist()
        images.append(labelled_image(boxes, tuple(names[one] for one in classes)))
        answers.append([])
        for (x1, y1, x2, y2), own in zip(boxes.tolist(), classes, strict=True):
            entry = {"image_id": image, "category_id": own, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            truths.append(entry | {"id": len(truths) + 1, "iscrowd": 0, "area": 1})
            for guess in (own, int(random.integers(3))):
                score, left = random.random(), x1 + random.uniform(0, 9)
                answers[-1].append(Detection(names[guess], score, (left, y1, x2, y2)))
                bbox = [left, y1, x2 - left, y2 - y1]
                guesses.append(entry | {"category_id": guess, "score": score, "bbox": bbox})
    index = COCO()
    index.dataset = {"info": {}, "annotations": truths, "images": [{"id": i} for i in range(12)]}
    index.dataset["categories"] = [{"id": i} for i in range(3)]
    index.createIndex()
    library = COCOeval(index, index.loadRes(guesses), "bbox")
    for step in (library.evaluate, library.accumulate, library.summarize):
        step()
    ours = coco_box_ap(images, answers).values()
    assert np.mean(list(ours), axis=0) == pytest.approx(100 * library.stats[:3])
