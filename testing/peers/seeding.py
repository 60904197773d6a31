"""Weights and photos that any framework's process can make alike, from NumPy alone."""

import re
import zlib

import numpy as np

# Enlarged; and, as a half rounds, enlarged and shrunk against the limit on the long side.
PHOTO_SIZES = [(300, 301), (100, 400), (1600, 400)]
WHOLE_PHOTO_SIZES = [(113, 150), (420, 250)]  # enlarged and shrunk, for the small models
_GAINS = {  # of the output layers, for many boxes with well-spread scores
    r"cls_logits|objectness_logits|rpn_cls": 2.0,
    r"rpn\.head\.bbox_pred|anchor_deltas|rpn_reg": 0.4,
    r"cls_score|fc_cls": 4.0,
    r"box_predictor\.(\d\.)?bbox_pred|fc_reg": 6.0,
    r"mask_fcn|conv_fcn|mask_head.*(convs|\d\.0\.weight)|keypoint_head\.\d": 1.5,
    r"conv5_mask|deconv|upsample|score_lowres": 3.0,
}


def photo(height, width):
    """RGB rectangles, with grain, so that the resampling shows."""
    random = np.random.RandomState(height)
    pixels = np.zeros((height, width, 3), np.int32)
    for count in range(40):
        y, x = random.randint(height), random.randint(width)
        reach = max(height, width) // (1 + count // 3)
        pixels[max(y - reach, 0) : y + 9, max(x - reach, 0) : x + 9] = random.randint(216, size=3)
    return (pixels + random.randint(40, size=pixels.shape)).astype(np.uint8)


def seeded_weights(shapes, resnet, caffe_style=False, gains=None):
    """Float32 arrays of these shapes. A backbone's come from `resnet`, as far as it reaches.

    `gains` has a factor for some of the keys.
    """
    weights = {}
    for key, shape in shapes.items():
        real = resnet.get(_in_resnet(key))
        real = real if real is not None and real.shape == tuple(shape) else None
        weights[key] = np.array(_random(key, shape) if real is None else real, np.float32)
        if caffe_style and list(shape) == [64, 3, 7, 7]:
            weights[key] = weights[key][:, ::-1] / np.float32(58)
        if gains and key in gains:
            weights[key] = weights[key] * np.float32(gains[key])
    return weights


def _in_resnet(key):
    block = re.search(r"(layer|res)(\d)\.(\d+)\.", key)
    if not key.startswith("backbone") or "fpn" in key:
        return None
    is_norm = bool(re.search(r"norm|bn\d|downsample\.1", key))
    if number := re.search(r"(?:conv|bn)(\d)", key):
        layer = ("bn" if is_norm else "conv") + number[1]
    else:
        layer = f"downsample.{int(is_norm)}"
    place = f"layer{int(block[2]) - (block[1] == 'res')}.{block[3]}." if block else ""
    return f"{place}{layer}.{key.rpartition('.')[2]}"


def _random(key, shape):
    random = np.random.RandomState(zlib.crc32(key.encode()))
    if len(shape) > 1:
        gain = next((gain for name, gain in _GAINS.items() if re.search(name, key)), 1.0)
        return random.uniform(-1, 1, shape) * gain * np.sqrt(3 / np.prod(shape[1:]))
    if key.endswith(("weight", "running_var")):
        quiet = key.endswith("weight") and re.search(r"layer\d|res\d", key)  # an added block
        return random.uniform(0.5, 1.5, shape) * (0.1 if quiet else 1)
    return random.uniform(-0.1, 0.1, shape)
