"""Records Detectron2's and MMDetection's answers on seeded weights, beside this file.

It runs in an environment that has both:

    micromamba create -p /tmp/peers -c conda-forge 'detectron2=*=cpu*' mmdet 'mmcv=2.1.0=cpu*' \
        safetensors 'setuptools<80'
    /tmp/peers/bin/python record.py $(hf download -q facebook/detr-resnet-50 model.safetensors)
"""

import json
import sys
from pathlib import Path

import detectron2
import mmdet
import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.engine import DefaultPredictor
from mmdet.apis import inference_detector, init_detector
from safetensors.numpy import load_file
from seeding import PHOTO_SIZES, photo, seeded_weights

PREFIX = "model.backbone.conv_encoder.model."


def run_detectron2(name):
    config = model_zoo.get_config(f"COCO-Detection/{name}.yaml")
    config.MODEL.DEVICE, config.MODEL.WEIGHTS = "cpu", ""
    if name.endswith("101_FPN_3x"):  # the order of anchors shows only with several sizes a level
        config.MODEL.ANCHOR_GENERATOR.SIZES = [[32, 64, 128, 256, 512]]
    predictor = DefaultPredictor(config)

    def detect(bgr):
        found = predictor(bgr)["instances"]
        return found.pred_classes, found.scores, found.pred_boxes.tensor

    return predictor.model, detect, f"detectron2 {detectron2.__version__}"


def run_mmdetection(name):
    config = Path(mmdet.__file__).parent / ".mim/configs/faster_rcnn" / f"{name}.py"
    model = init_detector(str(config), device="cpu")

    def detect(bgr):
        found = inference_detector(model, bgr).pred_instances
        return found.labels, found.scores, found.bboxes

    return model, detect, f"mmdet {mmdet.__version__}"


MODELS = {
    "detectron2_r50": (run_detectron2, "faster_rcnn_R_50_FPN_1x", True),
    "detectron2_r101": (run_detectron2, "faster_rcnn_R_101_FPN_3x", True),
    "mmdetection_r50": (run_mmdetection, "faster-rcnn_r50_fpn_1x_coco", False),
    "mmdetection_r101": (run_mmdetection, "faster-rcnn_r101_fpn_1x_coco", False),
    "mmdetection_r50_caffe": (run_mmdetection, "faster-rcnn_r50-caffe_fpn_1x_coco", True),
}

if __name__ == "__main__":
    resnet = {key.removeprefix(PREFIX): value for key, value in load_file(sys.argv[1]).items()}
    for name, (run, config, caffe_style) in MODELS.items():
        model, detect, version = run(config)
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        weights = seeded_weights(shapes, resnet, caffe_style)
        model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
        answers = {}
        for size in PHOTO_SIZES if name.endswith("r50") else PHOTO_SIZES[1:2]:
            labels, scores, boxes = detect(photo(*size)[..., ::-1].copy())
            answers["{}x{}".format(*size)] = torch.column_stack([labels, scores, boxes]).numpy()
        about = json.dumps({"version": version, "config": config, "shapes": shapes})
        np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), about=about, **answers)
