"""Builds any model of Detectron2's or MMDetection's zoo with seeded weights, and saves it.

It runs in that framework's environment, with Python 3.8 or later, and the framework's own saver
writes OUT/model.pth. It has five classes and takes small images, unless --full-size is given.

    python zoo.py detectron2 COCO-Detection/faster_rcnn_R_50_C4_1x OUT MODEL.RPN.NMS_THRESH=0.6
    python zoo.py lazyconfig COCO-Detection/retinanet_R_50_FPN_1x OUT model.test_nms_thresh=0.6
    python zoo.py mmdetection hrnet/cascade-rcnn_hrnetv2p-w18-20e_coco OUT neck.out_channels=256
"""

import argparse
import ast
import json
import math
import os
import re
from pathlib import Path
from typing import Callable, NamedTuple

import torch
from seeding import photo, seeded_weights

CLASSES = ["ant", "bee", "cat", "dog", "eel"]
# The spread that each kind of layer's output is scaled to, for many boxes with distinct scores.
_SPREADS = {
    r"anchor_deltas|rpn_reg|retina_reg|^head\.bbox_pred": 0.3,
    r"retina_cls|^head\.cls_score": 0.6,
    r"fc_mask_iou": 0.5,
    r"cls_score|fc_cls|objectness|rpn_cls|conv_logits|mask_head\.predictor": 2.0,
}


class ZooModel(NamedTuple):
    model: torch.nn.Module
    shapes: dict
    gains: dict
    """With the shapes, all that `seeded_weights` needs to make its weights again."""
    detect: Callable
    """Takes BGR pixels. Gives labels, scores and boxes; then any masks; then any keypoints."""


@torch.no_grad()
def seed(model, detect):
    """Seeds the weights, and then scales each layer in turn so that no signal dies or explodes."""
    state = model.state_dict()
    shapes = {key: list(value.shape) for key, value in state.items() if value.is_floating_point()}
    weights = seeded_weights(shapes, {}, caffe_style=True)
    for key, value in weights.items():
        state[key].copy_(torch.from_numpy(_rescaled_if_standardised(key, value, shapes).copy()))
    gains = {}

    def scale_once(name):
        def hook(layer, inputs, output):
            if f"{name}.weight" in gains or not output.numel():
                return None
            spread = next((x for key, x in _SPREADS.items() if re.search(key, name)), 1.0)
            gains[f"{name}.weight"] = gain = float(f"{spread / output.std():.3g}")
            layer.weight *= torch.tensor(gain)
            return layer.forward(*inputs)

        return hook

    hooks = [
        layer.register_forward_hook(scale_once(name))
        for name, layer in model.named_modules()
        if len(shapes.get(f"{name}.weight", ())) > 1
    ]
    detect(photo(150, 200))
    for hook in hooks:
        hook.remove()
    return ZooModel(model, shapes, gains, detect)


def _rescaled_if_standardised(key, value, shapes):
    """DetectoRS standardises its filters, so these tensors decide the scale, and not `weight`."""
    if key.endswith("weight_gamma"):
        return (0.5 + abs(value) / 2) / math.sqrt(math.prod(shapes[key[: -len("_gamma")]][1:]))
    factor = {"weight_beta": 1e-4, "weight_diff": 0.1}.get(key.rpartition(".")[2])
    return value * factor if factor else value


def build_detectron2(name, changes, folder, full_size=False):
    from detectron2 import model_zoo
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.engine import DefaultPredictor

    run_modulated_convolution_on_cpu()
    config = model_zoo.get_config(f"{name}.yaml")
    small = {
        "MODEL.ROI_HEADS.NUM_CLASSES": len(CLASSES),
        "MODEL.RETINANET.NUM_CLASSES": len(CLASSES),
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 80,
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 80,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 60,
        "INPUT.MIN_SIZE_TEST": 160,
        "INPUT.MAX_SIZE_TEST": 256,
        "TEST.DETECTIONS_PER_IMAGE": 20,
    }
    changes = {
        "MODEL.DEVICE": "cpu",
        "MODEL.WEIGHTS": "",
        **({} if full_size else small),
        **changes,
    }
    config.merge_from_list([part for pair in changes.items() for part in pair])
    predictor = DefaultPredictor(config)

    def detect(bgr):
        found = predictor(bgr)["instances"].get_fields()
        boxes = found["pred_classes"], found["scores"], found["pred_boxes"].tensor
        return boxes, found.get("pred_masks"), found.get("pred_keypoints")

    seeded = seed(predictor.model, detect)
    DetectionCheckpointer(predictor.model, str(folder)).save("model", iteration=9)
    (folder / "config.yaml").write_text(config.dump())
    return seeded


def build_lazyconfig(name, changes, folder, full_size=False):
    """Detectron2's Python configurations. `name` may also be the path of a file of your own."""
    from detectron2 import model_zoo
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import LazyConfig, instantiate
    from omegaconf import OmegaConf
    from PIL import Image

    run_modulated_convolution_on_cpu()
    config = LazyConfig.load(name) if name.endswith(".py") else model_zoo.get_config(f"{name}.py")
    if not full_size:
        _shrink_lazyconfig(config)
    for key, value in changes.items():
        OmegaConf.update(config, key, value, merge=False)
    LazyConfig.save(config, str(folder / "config.yaml"))
    model, mapper = instantiate(config.model).eval(), instantiate(config.dataloader.test.mapper)

    @torch.no_grad()
    def detect(bgr):
        Image.fromarray(bgr[..., ::-1]).save(file := folder / "photo.png")
        found = model([mapper({"file_name": str(file)})])[0]["instances"].get_fields()
        boxes = found["pred_classes"], found["scores"], found["pred_boxes"].tensor
        return boxes, found.get("pred_masks"), found.get("pred_keypoints")

    seeded = seed(model, detect)
    DetectionCheckpointer(model, str(folder)).save("model", iteration=9)
    return seeded


def _shrink_lazyconfig(config):
    model = config.model
    if "roi_heads" in model:
        heads = model.roi_heads
        heads.num_classes = min(heads.num_classes, len(CLASSES))
        model.proposal_generator.update(pre_nms_topk=(2000, 80), post_nms_topk=(1000, 60))
        (heads.get("box_predictors") or [heads.box_predictor])[-1].test_topk_per_image = 20
    else:
        model.update(num_classes=len(CLASSES), test_topk_candidates=80, max_detections_per_image=20)
    config.dataloader.test.mapper.augmentations[0].update(short_edge_length=160, max_size=256)


def build_mmdetection(name, changes, folder, full_size=False):
    """The keys of `changes` are those below `model`, unless they start with `test_dataloader`."""
    import mmdet
    from mmdet.apis import inference_detector
    from mmengine import Config
    from mmengine.runner import Runner

    run_deformable_pooling_on_cpu()
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / f"{name}.py")
    classes = None if full_size else CLASSES
    if classes:
        _shrink_mmdetection(config)
    config.merge_from_dict(
        {key if key.startswith("test_data") else f"model.{key}": x for key, x in changes.items()}
    )
    # The saver takes the class names from the training data.
    dataset = {"type": "CocoDataset", "ann_file": "train.json", "data_prefix": {"img": ""}}
    config.train_dataloader.dataset = {
        **dataset,
        "metainfo": {"classes": classes} if classes else None,
    }
    config.work_dir, config.log_level, config.custom_hooks = "work", "ERROR", []
    config.visualizer.vis_backends = []
    start = Path.cwd()
    os.chdir(folder)  # so that no path of this machine is stored
    image = {"id": 1, "file_name": "a.jpg", "width": 99, "height": 99}
    categories = [{"id": index, "name": label} for index, label in enumerate(CLASSES)]
    labels = {"images": [image], "annotations": [], "categories": categories}
    Path("train.json").write_text(json.dumps(labels))
    runner = Runner.from_cfg(config)
    model = runner.model
    model.eval()
    model.cfg = config

    def detect(bgr):
        found = inference_detector(model, bgr).pred_instances
        return (found.labels, found.scores, found.bboxes), found.get("masks"), None

    seeded = seed(model, detect)
    runner.save_checkpoint(".", "model.pth", save_optimizer=False, save_param_scheduler=False)
    os.chdir(start)
    return seeded


def _shrink_mmdetection(config):
    def set_classes(node):
        if isinstance(node, dict) and "num_classes" in node:
            node["num_classes"] = len(CLASSES)
        if isinstance(node, (dict, list)):
            for inner in node.values() if isinstance(node, dict) else node:
                set_classes(inner)

    set_classes(config.model)
    test = config.model.test_cfg
    if "rpn" in test:
        test.rpn.update(nms_pre=80, max_per_img=60)
        test.rcnn.update(max_per_img=20)
    else:
        test.update(nms_pre=80, max_per_img=20)
    dataset = config.test_dataloader.dataset
    dataset.pipeline[1].scale = (256, 160)
    dataset.update(type="CocoDataset", metainfo={"classes": CLASSES})


def run_modulated_convolution_on_cpu():
    """Detectron2 has this operator for CUDA alone, so torchvision's stands in."""
    from detectron2.layers import deform_conv
    from torchvision.ops import deform_conv2d

    def convolve(input, offset, mask, weight, bias, stride, padding, dilation, *_groups):
        return deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)

    deform_conv.modulated_deform_conv = convolve


def run_deformable_pooling_on_cpu():
    """MMCV has this operator for CUDA alone, so its ROI align of each shifted bin stands in."""
    import sys

    from mmcv.ops import roi_align

    def pool(input, rois, offsets, size, scale, sampling_ratio, gamma):
        bins, sides = size[0], (rois[:, 3:] - rois[:, 1:3])[:, :, None, None]
        rows, columns = torch.meshgrid(torch.arange(bins), torch.arange(bins), indexing="ij")
        starts = rois[:, 1:3, None, None] + sides * torch.stack([columns, rows]) / bins
        if offsets is not None:
            starts = starts + gamma * sides * offsets
        images = rois[:, :1, None, None].expand(-1, 1, bins, bins)
        cells = torch.cat([images, starts, starts + sides / bins], 1).permute(0, 2, 3, 1)
        cells = cells.reshape(-1, 5).contiguous()
        pooled = roi_align(input, cells, 1, scale, sampling_ratio, "avg", True)
        return pooled.view(len(rois), bins, bins, -1).permute(0, 3, 1, 2).contiguous()

    sys.modules["mmcv.ops.deform_roi_pool"].deform_roi_pool = pool


BUILDERS = {
    "detectron2": build_detectron2,
    "lazyconfig": build_lazyconfig,
    "mmdetection": build_mmdetection,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=BUILDERS)
    parser.add_argument("config", help="its path in the zoo, with no suffix")
    parser.add_argument("out", type=Path)
    parser.add_argument("changes", nargs="*", help="each as KEY=PYTHON_LITERAL")
    parser.add_argument("--full-size", action="store_true")
    arguments = parser.parse_args()
    pairs = (change.split("=", 1) for change in arguments.changes)
    changes = {key: ast.literal_eval(value) for key, value in pairs}
    arguments.out.mkdir(parents=True, exist_ok=True)
    BUILDERS[arguments.framework](arguments.config, changes, arguments.out, arguments.full_size)


if __name__ == "__main__":
    main()
