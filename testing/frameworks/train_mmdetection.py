"""Trains and evaluates a tiny Mask R-CNN with MMDetection's own runner, in the current folder."""

from pathlib import Path

import mmdet
from mmengine import Config
from mmengine.runner import Runner
from shapes import CLASSES, freeze_large_layers

ZOO = Path(mmdet.__file__).parent / ".mim/configs"
CHANGES = {
    "work_dir": "output",
    "randomness.seed": 1,
    "model.backbone.depth": 18,
    "model.backbone.init_cfg": None,
    "model.backbone.frozen_stages": -1,
    "model.backbone.norm_eval": False,
    "model.neck.in_channels": [64, 128, 256, 512],
    "model.neck.out_channels": 32,
    "model.rpn_head.anchor_generator.scales": [6],
    "model.rpn_head.in_channels": 32,
    "model.rpn_head.feat_channels": 32,
    "model.roi_head.bbox_roi_extractor.out_channels": 32,
    "model.roi_head.bbox_head.in_channels": 32,
    "model.roi_head.bbox_head.fc_out_channels": 64,
    "model.roi_head.bbox_head.num_classes": len(CLASSES),
    "model.roi_head.mask_roi_extractor.out_channels": 32,
    "model.roi_head.mask_head.in_channels": 32,
    "model.roi_head.mask_head.conv_out_channels": 16,
    "model.roi_head.mask_head.num_convs": 1,
    "model.roi_head.mask_head.num_classes": len(CLASSES),
    "model.train_cfg.rpn_proposal.nms_pre": 100,
    "model.train_cfg.rcnn.sampler.num": 32,
    "model.test_cfg.rpn.max_per_img": 100,
    "train_cfg.max_epochs": 1,
    "train_dataloader.batch_size": 4,
    "train_dataloader.dataset.pipeline.2.scale": (64, 64),
    "val_dataloader.dataset.pipeline.1.scale": (112, 72),
    "val_evaluator.ann_file": "photos.json",
    "val_evaluator.outfile_prefix": "output/results",
    "optim_wrapper.optimizer": {"_delete_": True, "type": "Adam", "lr": 0.002},
    "param_scheduler": [],
}

if __name__ == "__main__":
    cfg = Config.fromfile(ZOO / "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py")
    cfg.merge_from_dict(CHANGES)
    for loader, name in ((cfg.train_dataloader, "train"), (cfg.val_dataloader, "photos")):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root="", ann_file=f"{name}.json", data_prefix={"img": name})
        loader.dataset.metainfo = {"classes": list(CLASSES)}
    cfg.test_dataloader = cfg.val_dataloader
    runner = Runner.from_cfg(cfg)
    freeze_large_layers(runner.model)
    runner.train()
