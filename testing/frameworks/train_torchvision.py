"""Trains a tiny Mask R-CNN in torchvision, in the current folder. It tests at the default size."""

from pathlib import Path

import torch
from pycocotools.coco import COCO
from shapes import CLASSES, freeze_large_layers
from torchvision.io import read_image
from torchvision.models import resnet18
from torchvision.models.detection import backbone_utils, faster_rcnn, mask_rcnn
from torchvision.ops import masks_to_boxes

WIDTH, BATCH_SIZE = 32, 4


def tiny_model():
    layers = {f"layer{index + 1}": str(index) for index in range(4)}
    return mask_rcnn.MaskRCNN(
        backbone_utils.BackboneWithFPN(resnet18(), layers, [64, 128, 256, 512], WIDTH),
        rpn_pre_nms_top_n_train=100,
        box_batch_size_per_image=32,
        box_head=faster_rcnn.TwoMLPHead(WIDTH * 7 * 7, 64),
        box_predictor=faster_rcnn.FastRCNNPredictor(64, 1 + len(CLASSES)),
        mask_head=mask_rcnn.MaskRCNNHeads(WIDTH, [16], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, 1 + len(CLASSES)),
    )


def examples():
    data = COCO("train.json")
    for number, image in data.imgs.items():
        objects = data.imgToAnns[number]
        masks = torch.stack([torch.from_numpy(data.annToMask(one)) for one in objects])
        labels = torch.tensor([one["category_id"] for one in objects])
        target = {"boxes": masks_to_boxes(masks), "labels": labels, "masks": masks}
        yield read_image(f"train/{image['file_name']}") / 255, target


def train(model):
    freeze_large_layers(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    for batch in torch.utils.data.DataLoader(list(examples()), BATCH_SIZE, collate_fn=list):
        optimizer.zero_grad()
        sum(model(*zip(*batch)).values()).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(1)
    model = tiny_model()
    default_size, model.transform.min_size = model.transform.min_size, (64,)
    train(model)
    model.transform.min_size = default_size
    Path("output").mkdir()
    torch.save(model.state_dict(), "output/weights.pth")
    torch.save(model, "output/whole_model.pth")
