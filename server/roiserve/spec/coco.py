"""COCO's 80 classes, whose category ids have gaps."""

from collections.abc import Sequence

# fmt: off
COCO_NAMES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)
# fmt: on
_GAPS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = tuple(number for number in range(1, 91) if number not in _GAPS)
_MAX_NAME_MISMATCHES = (
    8  # Darknet's list has six of Pascal VOC's words, such as "sofa" and "tvmonitor"
)


def are_coco_names(labels: Sequence[str]) -> bool:
    """Whether these are COCO's classes in COCO's order, in any of the usual spellings."""
    if len(labels) != len(COCO_NAMES):
        return False
    plain = (label.replace("_", " ").lower() for label in labels)
    return (
        sum(ours != cocos for ours, cocos in zip(plain, COCO_NAMES, strict=True))
        <= _MAX_NAME_MISMATCHES
    )
