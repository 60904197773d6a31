"""Darknet files with seeded weights."""

import struct

import numpy as np

from roiserve.convert.importers.darknet.cfg import parse


def _conv(filters, size, activation="leaky", **others):
    settings = {"filters": filters, "size": size, "stride": 1, "pad": 1} | others
    settings |= {"batch_normalize": int(activation != "linear"), "activation": activation}
    return "[convolutional]\n" + "".join(f"{key}={value}\n" for key, value in settings.items())


def _yolo(mask):
    return _conv(14, 1, "linear") + (
        f"[yolo]\nmask={mask}\nanchors=6,8, 12,9, 20,25, 40,30\nclasses=2\nnum=4\nscale_x_y=1.1\n"
    )


SMALL_CFG = "".join(
    [
        "[net]\nwidth=96\nheight=64\nchannels=3\n",
        _conv(8, 3, stride=2),
        "[maxpool]\nsize=2\nstride=2\n",
        _conv(8, 3, "relu", groups=8),
        "[dropout]\nprobability=.1\n",
        "[shortcut]\nfrom=-3\nactivation=linear\n",
        _conv(12, 3, stride=2),
        "[maxpool]\nsize=2\nstride=1\n[maxpool]\nsize=5\nstride=1\n[route]\nlayers=-1,-3\n",
        _conv(8, 1),
        _yolo("2,3"),
        "[route]\nlayers=-4\n[upsample]\nstride=2\n[route]\nlayers=-1, 4\n",
        _yolo("0,1"),
    ]
)


def _residual_block(width, **others):
    return _conv(width // 2, 1) + _conv(width, 3, **others) + "[shortcut]\nfrom=-3\n"


# Shortcuts after each activation, on widths that can and cannot be fused, and one whose
# convolution a route reads too.
SHORTCUTS_CFG = "".join(
    [
        "[net]\nwidth=96\nheight=64\nchannels=3\n",
        _conv(12, 3, stride=2) + _residual_block(12),
        _conv(16, 3, stride=2) + _residual_block(16) + _residual_block(16, activation="relu"),
        _residual_block(16, activation="linear") + _residual_block(16),
        "[route]\nlayers=-1,-2\n" + _conv(16, 3, "relu", stride=2) + _yolo("0,1"),
    ]
)


def yolov3_cfg(side):
    """The layers of YOLOv3 (Redmon and Farhadi, 2018), with 80 classes."""
    text = f"[net]\nwidth={side}\nheight={side}\nchannels=3\n" + _conv(32, 3)
    for width, blocks in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        text += _conv(width, 3, stride=2) + _residual_block(width) * blocks
    anchors = "10,13, 16,30, 33,23, 30,61, 62,45, 59,119, 116,90, 156,198, 373,326"
    for width, lateral, mask in ((512, None, "6,7,8"), (256, 61, "3,4,5"), (128, 36, "0,1,2")):
        if lateral:
            text += "[route]\nlayers=-4\n" + _conv(width, 1) + "[upsample]\nstride=2\n"
            text += f"[route]\nlayers=-1,{lateral}\n"
        text += (_conv(width, 1) + _conv(2 * width, 3)) * 3 + _conv(255, 1, "linear")
        text += f"[yolo]\nmask={mask}\nanchors={anchors}\nclasses=80\nnum=9\n"
    return text


def write_weights(cfg, path):
    """Scaled so that the maps neither vanish nor grow, however deep the network is."""
    network, random, channels = parse(cfg.read_text()), np.random.default_rng(0), {-1: 3}
    with path.open("wb") as file:
        file.write(struct.pack("<3iq", 0, 2, 0, 0))
        for index, layer in enumerate(network.layers):
            channels[index] = sum(channels[at] for at in layer.get("layers", [index - 1]))
            if layer["kind"] != "convolutional":
                continue
            inputs, outputs = (
                channels[index] // layer["groups"] * layer["size"] ** 2,
                layer["filters"],
            )
            channels[index], parts = outputs, [random.normal(0, 0.1, outputs)]
            if index in network.batch_norm_layers:
                gain = 0.3 if network.layers[index + 1]["kind"] == "shortcut" else 1.3
                means, variances = random.normal(0, 0.1, outputs), random.uniform(0.8, 1.2, outputs)
                parts += [np.full(outputs, gain), means, variances]
            parts.append(random.standard_normal(outputs * inputs, np.float32) / inputs**0.5)
            file.writelines(part.astype("<f4").tobytes() for part in parts)
    return path


def write_small(folder):
    """Returns the paths of `SMALL_CFG` and of its weights."""
    (cfg := folder / "small.cfg").write_text(SMALL_CFG)
    return cfg, write_weights(cfg, folder / "small.weights")
