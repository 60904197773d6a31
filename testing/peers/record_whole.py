"""Records Detectron2's and MMDetection's checkpoint files, configurations and whole answers.

It runs in their environment, as record.py does. Each checkpoint is written by its framework's own
saver. The weights are seeded, so only their checksums are kept, and the tests put them back.
"""

import json
import os
import tempfile
import zipfile
import zlib
from pathlib import Path

import mmdet
import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from mmdet.apis import inference_detector, init_detector
from mmengine import Config
from mmengine.runner import Runner
from pycocotools import mask as coco_masks
from seeding import WHOLE_PHOTO_SIZES, photo, seeded_weights

HERE = Path(__file__).resolve().parent
CLASSES = ["ant", "bee", "cat", "dog", "eel"]
DETECTRON2 = {
    "mask_group_norm": ("Misc/mask_rcnn_R_50_FPN_3x_gn", {}),
    "cascade_mask_resnext": (
        "Misc/cascade_mask_rcnn_R_50_FPN_1x",
        {
            "MODEL.RESNETS.NUM_GROUPS": 32,
            "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
            "MODEL.RESNETS.STRIDE_IN_1X1": False,
            "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True,
        },
    ),
    "keypoint": ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x", {}),
    "mask_unusual": (
        "Detectron1-Comparisons/mask_rcnn_R_50_FPN_noaug_1x",
        {
            "INPUT.FORMAT": "RGB",
            "MODEL.PIXEL_STD": [0.3, 0.4, 0.5],
            "MODEL.FPN.OUT_CHANNELS": 64,
            "MODEL.RPN.CONV_DIMS": [-1, -1],
            "MODEL.RPN.BBOX_REG_WEIGHTS": (2.0, 3.0, 1.0, 0.5),
            "MODEL.RPN.NMS_THRESH": 0.6,
            "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 12,
            "MODEL.ANCHOR_GENERATOR.SIZES": [[20, 60]],
            "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3"],
            "MODEL.ROI_HEADS.NMS_THRESH_TEST": 0.3,
            "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 10,
        },
    ),
}
MMDETECTION = {
    "mask_group_norm": ("gn/mask-rcnn_r50_fpn_gn-all_2x_coco", {}),
    "cascade_mask_resnext": (
        "cascade_rcnn/cascade-mask-rcnn_x101-32x4d_fpn_1x_coco",
        {"backbone.depth": 50, "roi_head.bbox_head.1.reg_class_agnostic": False},
    ),
    "mask_unusual": (
        "mask_rcnn/mask-rcnn_r50-caffe_fpn_1x_coco",
        {
            "data_preprocessor.pad_size_divisor": 64,
            "rpn_head.num_convs": 2,
            "rpn_head.anchor_generator.scales": [4, 9],
            "rpn_head.bbox_coder.target_stds": [0.5, 0.4, 1.0, 2.0],
            "roi_head.bbox_roi_extractor.finest_scale": 20,
            "roi_head.bbox_roi_extractor.roi_layer.aligned": False,
            "roi_head.mask_roi_extractor.roi_layer.sampling_ratio": 1,
            "test_cfg.rpn.min_bbox_size": 12,
            "test_cfg.rcnn.score_thr": 0.01,
            "test_cfg.rcnn.nms.iou_threshold": 0.3,
            "test_cfg.rcnn.mask_thr_binary": 0.6,
        },
    ),
}


def seed(model):
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    shapes = {key: shape for key, shape in shapes.items() if "num_batches" not in key}
    weights = seeded_weights(shapes, {}, caffe_style=True)
    model.load_state_dict({key: torch.from_numpy(x) for key, x in weights.items()}, strict=False)
    return shapes


def run_detectron2(name, changes, folder):
    config = model_zoo.get_config(f"{name}.yaml")
    changes = changes | {
        "MODEL.DEVICE": "cpu",
        "MODEL.WEIGHTS": "",
        "MODEL.ROI_HEADS.NUM_CLASSES": len(CLASSES),
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 80,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 60,
        "INPUT.MIN_SIZE_TEST": 160,
        "INPUT.MAX_SIZE_TEST": 256,
        "TEST.DETECTIONS_PER_IMAGE": 20,
    }
    config.merge_from_list([part for pair in changes.items() for part in pair])
    predictor = DefaultPredictor(config)
    shapes = seed(predictor.model)
    DetectionCheckpointer(predictor.model, str(folder)).save("model", iteration=9)
    (folder / "config.yaml").write_text(config.dump())

    def detect(bgr):
        found = predictor(bgr)["instances"].get_fields()
        boxes = found["pred_classes"], found["scores"], found["pred_boxes"].tensor
        return boxes, found.get("pred_masks"), found.get("pred_keypoints")

    return shapes, detect


def run_mmdetection(name, changes, folder):
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / f"{name}.py")
    changes = changes | {
        "backbone.init_cfg": None,
        "data_preprocessor.std": [1.0, 1.5, 2.0],
        "test_cfg.rpn.nms_pre": 80,
        "test_cfg.rpn.max_per_img": 60,
        "test_cfg.rcnn.max_per_img": 20,
    }
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    heads = config.model.roi_head
    for head in [
        heads.mask_head,
        *(heads.bbox_head if "num_stages" in heads else [heads.bbox_head]),
    ]:
        head.num_classes = len(CLASSES)
    config.test_dataloader.dataset.pipeline[1].scale = (256, 160)
    config.train_dataloader.dataset.update(metainfo={"classes": CLASSES}, lazy_init=True)
    config.train_dataloader.dataset.update(data_root="", ann_file="train.json", filter_cfg=None)
    image = {"id": 1, "file_name": "a.jpg", "width": 99, "height": 99}
    categories = [{"id": index, "name": label} for index, label in enumerate(CLASSES)]
    os.chdir(folder)  # so that no path of this machine is stored
    labels = {"images": [image], "annotations": [], "categories": categories}
    Path("train.json").write_text(json.dumps(labels))
    config.work_dir, config.log_level = "work", "ERROR"
    config.visualizer.vis_backends = []
    runner = Runner.from_cfg(config)
    shapes = seed(runner.model)
    runner.save_checkpoint(".", "model.pth", save_optimizer=False, save_param_scheduler=False)
    os.chdir(HERE)
    model = init_detector(config, str(folder / "model.pth"), device="cpu", palette="coco")

    def detect(bgr):
        found = inference_detector(model, bgr).pred_instances
        return (found.labels, found.scores, found.bboxes), found.masks, None

    return shapes, detect


def record(run, name, changes, destination):
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(destination, "w", zipfile.ZIP_LZMA) as kept,
    ):
        shapes, detect = run(name, changes, Path(folder))
        answers = []
        for size in WHOLE_PHOTO_SIZES:
            boxes, masks, keypoints = detect(photo(*size)[..., ::-1].copy())
            answers.append({"rows": torch.column_stack(boxes).tolist()})
            if masks is not None:
                encoded = coco_masks.encode(np.asfortranarray(masks.permute(1, 2, 0).numpy()))
                answers[-1]["masks"] = [one["counts"].decode() for one in encoded]
            if keypoints is not None:
                answers[-1]["keypoints"] = keypoints.tolist()

        weights = seeded_weights(shapes, {}, caffe_style=True).values()
        seeded = {zlib.crc32(value.tobytes()) for value in weights}
        with zipfile.ZipFile(Path(folder, "model.pth")) as saved:
            checksums = {entry.filename: entry.CRC for entry in saved.infolist()}
            for entry in (one for one in checksums if checksums[one] not in seeded):
                kept.writestr(entry, saved.read(entry))
        if Path(folder, "config.yaml").exists():
            kept.write(Path(folder, "config.yaml"), "config.yaml")
        about = {"config": name, "shapes": shapes, "checksums": checksums, "answers": answers}
        kept.writestr("about.json", json.dumps(about))


if __name__ == "__main__":
    for origin, run, models in (
        ("detectron2", run_detectron2, DETECTRON2),
        ("mmdetection", run_mmdetection, MMDETECTION),
    ):
        for title, (name, changes) in models.items():
            record(run, name, changes, HERE / f"{origin}_{title}.zip")
