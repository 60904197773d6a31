"""Records Detectron2's and MMDetection's checkpoint files, configurations and whole answers.

It runs in one framework's environment, as zoo.py does. The weights are seeded, so only their
checksums are kept, and the tests put them back.

    build/mmdetection/bin/python testing/peers/record_whole.py mmdetection [TITLE...]

ConvNeXt also needs this folder on PYTHONPATH:

    pip install --no-deps --target build/mmpretrain --python-version 3.8 --only-binary :all: \
        torchvision==0.16.2
    pip install --no-deps --target build/mmpretrain mmpretrain==1.2.0 einops==0.7.0 mat4py \
        model-index markdown==3.7 ordered-set click==8.1.7
"""

import json
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as coco_masks
from seeding import WHOLE_PHOTO_SIZES, photo, seeded_weights
from zoo import BUILDERS

HERE = Path(__file__).resolve().parent
_LZMA = zipfile.ZIP_LZMA
_NARROW = {"MODEL.FPN.OUT_CHANNELS": 64, "MODEL.ROI_BOX_HEAD.FC_DIM": 64}
_RESNET_18 = {
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}
_MM_RESNET_18 = {"backbone.depth": 18, "neck.in_channels": [64, 128, 256, 512]}
_MM_NARROW = {**_MM_RESNET_18, "roi_head.bbox_head.fc_out_channels": 64}
_TINY_NECK = {"neck.in_channels": [16, 32, 64, 128]}
_TINY_SWIN = {"backbone.embed_dims": 16, "backbone.num_heads": [1, 2, 4, 4]}
_TINY_MASK_HEADS = {
    "roi_head.bbox_head.fc_out_channels": 64,
    "roi_head.mask_head.conv_out_channels": 32,
}
_TINY_RETINANET_HEAD = {"bbox_head.stacked_convs": 1, "bbox_head.feat_channels": 64}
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
    "c4_mask": (
        "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x",
        {"MODEL.RPN.POST_NMS_TOPK_TEST": 20},
    ),
    "dc5_mask": (
        "COCO-InstanceSegmentation/mask_rcnn_R_50_DC5_1x",
        {**_NARROW, "MODEL.RPN.CONV_DIMS": [-1], "MODEL.ROI_MASK_HEAD.CONV_DIM": 32},
    ),
    "deformable": ("Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5", _NARROW),
    "modulated_group_norm": (
        "Misc/mask_rcnn_R_50_FPN_3x_gn",
        {
            **_NARROW,
            "MODEL.RESNETS.NUM_GROUPS": 32,
            "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
            "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, False, True, True],
            "MODEL.RESNETS.DEFORM_MODULATED": True,
            "MODEL.ROI_BOX_HEAD.CONV_DIM": 64,
            "MODEL.ROI_MASK_HEAD.CONV_DIM": 64,
        },
    ),
    "retinanet": (
        "COCO-Detection/retinanet_R_50_FPN_1x",
        {**_NARROW, **_RESNET_18, "MODEL.RETINANET.BBOX_REG_WEIGHTS": (2.0, 3.0, 1.0, 0.5)},
    ),
    "retinanet_group_norm": (
        "COCO-Detection/retinanet_R_50_FPN_1x",
        {**_NARROW, **_RESNET_18, "MODEL.FPN.NORM": "GN"},
    ),
    "unresized": (
        "COCO-Detection/faster_rcnn_R_50_FPN_1x",
        {**_NARROW, **_RESNET_18, "INPUT.MIN_SIZE_TEST": 0},
    ),
}
_LAZY_RESNET_18 = {"_target_": "detectron2.modeling.ResNet.make_default_stages", "depth": 18}
LAZYCONFIG = {
    "new_baseline": (
        "new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ",
        {
            "model.backbone.bottom_up.stages": _LAZY_RESNET_18,
            "model.roi_heads.box_head.conv_dims": [32] * 4,
            "model.roi_heads.box_pooler.canonical_box_size": 60,
            "model.roi_heads.box_pooler.canonical_level": 3,
            "model.roi_heads.mask_head.conv_dims": [32] * 5,
            "model.roi_heads.mask_in_features": ["p3", "p4"],
            "model.roi_heads.mask_pooler.scales": [1 / 8, 1 / 16],
            "model.roi_heads.mask_pooler.canonical_box_size": 50,
        },
    ),
    "retinanet": (
        "COCO-Detection/retinanet_R_50_FPN_1x",
        {
            "model.backbone.bottom_up.stages": _LAZY_RESNET_18,
            "model.backbone.top_block.in_feature": "p5",
            "model.backbone.top_block.in_channels": 256,
            "model.head.conv_dims": [64, 64],
            "model.input_format": "RGB",
            "dataloader.train.mapper.image_format": "RGB",
            "dataloader.test.mapper.augmentations": [],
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
    "c4_mask": ("mask_rcnn/mask-rcnn_r50-caffe-c4_1x_coco", {"test_cfg.rpn.max_per_img": 20}),
    "dc5": (
        "faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco",
        {
            "backbone.depth": 18,
            "rpn_head.in_channels": 512,
            "rpn_head.feat_channels": 512,
            "roi_head.bbox_roi_extractor.out_channels": 512,
            "roi_head.bbox_head.in_channels": 512,
            "roi_head.bbox_head.fc_out_channels": 64,
        },
    ),
    "deformable_cascade": ("dcn/cascade-rcnn_r50-dconv-c3-c5_fpn_1x_coco", {}),
    "modulated": ("dcnv2/faster-rcnn_r50-mdconv-group4-c3-c5_fpn_1x_coco", {}),
    "deformable_pooling": (
        "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco",
        {
            **_MM_NARROW,
            "roi_head.bbox_roi_extractor.finest_scale": 20,
            "roi_head.bbox_roi_extractor.roi_layer.deform_fc_channels": 32,
        },
    ),
    "retinanet": ("retinanet/retinanet_r18_fpn_1x_coco", {}),
    "retinanet_unusual": (
        "retinanet/retinanet_r18_fpn_1x_coco",
        {
            "neck.type": "PAFPN",
            "neck.add_extra_convs": "on_lateral",
            "neck.relu_before_extra_convs": True,
            "bbox_head.stacked_convs": 2,
            "bbox_head.feat_channels": 64,
            "bbox_head.norm_cfg": {"type": "GN", "num_groups": 16},
            "test_cfg.nms": {"type": "soft_nms", "method": "gaussian", "sigma": 0.7},
        },
    ),
    "soft_nms": ("faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco", _MM_NARROW),
    "seesaw_cascade": (
        "seesaw_loss/cascade-mask-rcnn_r101_fpn_seesaw-loss-normed-mask_random-ms-2x_lvis-v1",
        _MM_RESNET_18,
    ),
    "sigmoid": ("v3det/faster_rcnn_r50_fpn_8x4_sample1e-3_mstrain_v3det_2x", _MM_NARROW),
    "mask_scoring": (
        "ms_rcnn/ms-rcnn_r50_fpn_1x_coco",
        {
            **_MM_NARROW,
            "roi_head.mask_iou_head.fc_out_channels": 64,
            "test_cfg.rcnn.max_per_img": 40,
        },
    ),
    "pafpn": ("pafpn/faster-rcnn_r50_pafpn_1x_coco", _MM_NARROW),
    "unresized_without_p2": (
        "faster_rcnn/faster-rcnn_r50_fpn_1x_coco",
        {
            **_MM_NARROW,
            "neck.start_level": 1,
            "neck.add_extra_convs": "on_output",
            "rpn_head.anchor_generator.strides": [8, 16, 32, 64, 128],
            "rpn_head.anchor_generator.scales": [4],
            "roi_head.bbox_roi_extractor.featmap_strides": [8, 16, 32],
            "roi_head.bbox_roi_extractor.finest_scale": 20,
            "test_dataloader.dataset.pipeline.1.scale": None,
            "test_dataloader.dataset.pipeline.1.scale_factor": 1.0,
        },
    ),
    "swin_mask": (
        "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco",
        {**_TINY_SWIN, **_TINY_NECK, **_TINY_MASK_HEADS, "backbone.depths": [2, 3, 2, 2]},
    ),
    "swin_retinanet_unusual": (
        "swin/retinanet_swin-t-p4-w7_fpn_1x_coco",
        {
            **_TINY_SWIN,
            **_TINY_RETINANET_HEAD,
            "backbone.depths": [1, 2, 2, 2],
            "backbone.window_size": 12,
            "backbone.mlp_ratio": 2,
            "backbone.qkv_bias": False,
            "backbone.qk_scale": 0.5,
            "backbone.patch_norm": False,
            "backbone.norm_cfg": {"type": "LN", "eps": 0.1},
            "neck.in_channels": [32, 64, 128],
        },
    ),
    "convnext_mask": (
        "convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco",
        {
            **_TINY_NECK,
            **_TINY_MASK_HEADS,
            "backbone.arch": {
                "_delete_": True,
                "depths": [1, 2, 3, 1],
                "channels": [16, 32, 64, 128],
            },
        },
    ),
    "convnext_retinanet_unusual": (
        "retinanet/retinanet_r18_fpn_1x_coco",
        {
            **_TINY_RETINANET_HEAD,
            "backbone": {
                "_delete_": True,
                "type": "mmpretrain.ConvNeXt",
                "arch": {"depths": [1, 1, 2, 1], "channels": [12, 20, 48, 64]},
                "out_indices": [0, 1, 2, 3],
                "gap_before_final_norm": False,
                "linear_pw_conv": False,
                "layer_scale_init_value": 0,
                "norm_cfg": {"type": "LN2d", "eps": 0.1},
            },
            "neck.in_channels": [12, 20, 48, 64],
        },
    ),
}
MODELS = {"detectron2": DETECTRON2, "lazyconfig": LAZYCONFIG, "mmdetection": MMDETECTION}


def record(build, name, changes, destination):
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(destination, "w", _LZMA) as kept:
        _, shapes, gains, detect = build(name, changes, Path(folder))
        answers = []
        for size in WHOLE_PHOTO_SIZES:
            boxes, masks, keypoints = detect(photo(*size)[..., ::-1].copy())
            answers.append({"rows": torch.column_stack(boxes).tolist()})
            if masks is not None:
                encoded = coco_masks.encode(np.asfortranarray(masks.permute(1, 2, 0).numpy()))
                answers[-1]["masks"] = [one["counts"].decode() for one in encoded]
            if keypoints is not None:
                answers[-1]["keypoints"] = keypoints.tolist()

        weights = seeded_weights(shapes, {}, caffe_style=True, gains=gains).values()
        seeded = {zlib.crc32(value.tobytes()) for value in weights}
        with zipfile.ZipFile(Path(folder, "model.pth")) as saved:
            checksums = {entry.filename: entry.CRC for entry in saved.infolist()}
            for entry in (one for one in checksums if checksums[one] not in seeded):
                kept.writestr(entry, saved.read(entry))
        if Path(folder, "config.yaml").exists():
            kept.write(Path(folder, "config.yaml"), "config.yaml")
        about = {"config": name, "shapes": shapes, "gains": gains}
        about.update(checksums=checksums, answers=answers)
        kept.writestr("about.json", json.dumps(about))


if __name__ == "__main__":
    origin, *titles = sys.argv[1:]
    for title in titles or MODELS[origin]:
        record(BUILDERS[origin], *MODELS[origin][title], HERE / f"{origin}_{title}.zip")
