"""Records the answers that torchvision, Detectron2 or MMDetection gives, for `roiserve compare`.

This file stands alone. It needs Python 3.8 and the one framework, and runs the model on the CPU.
The framework loads the checkpoint and the configuration itself, which can run any code in them.

    python recorder.py detectron2 model_final.pth photos/ --config config.yaml --out answers.json
    python recorder.py mmdetection epoch_12.pth photos/ --out answers.json
    python recorder.py torchvision whole_model.pth photos/ --out answers.json

torchvision's settings exist only in the live model, so that file is `torch.save(model, ...)`.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
EXIF_ORIENTATION = 0x0112


class Source(NamedTuple):
    """A model in its own framework."""

    framework: str
    version: str
    min_score: float
    max_boxes: int
    detect: Callable[[Path], Iterable[dict[str, Any]]]
    """Gives the COCO annotations for an image file, without their `image_id`."""
    classes: int | None = None
    """How many its head has, which shows whether the import has left some out."""
    model: Any = None
    """The network itself, for `backbone_exporter.py`."""


def load_torchvision(checkpoint: Path, config: Path | None) -> Source:
    if config:
        sys.exit("error: torchvision has no configuration file, so leave out --config")
    model = torch.load(checkpoint, "cpu", pickle_module=pickle)
    if not hasattr(model, "transform"):
        sys.exit(f"error: {checkpoint} is not a whole model. Save one with torch.save(model, FILE)")
    return torchvision_source(model.eval())


def torchvision_source(model: Any) -> Source:
    import torchvision

    def detect(photo: Path) -> list[dict[str, Any]]:
        with Image.open(photo) as image:
            return run_torchvision(model, image)

    heads = getattr(model, "roi_heads", model)  # a RetinaNet has these settings itself
    limits = heads.score_thresh, heads.detections_per_img
    classifier = getattr(getattr(heads, "box_predictor", None), "cls_score", None)
    classes = classifier.out_features - 1 if isinstance(classifier, torch.nn.Linear) else None
    return Source("torchvision", torchvision.__version__, *limits, detect, classes)


@torch.no_grad()
def run_torchvision(model: Any, image: Image.Image) -> list[dict[str, Any]]:
    """The model's annotations. Its masks are pasted one at a time, to bound the memory."""
    from torchvision.models.detection.roi_heads import paste_masks_in_image
    from torchvision.transforms.functional import to_tensor

    def hold_back_masks(_module: Any, _inputs: Any, outputs: Any) -> None:
        (found,), _losses = outputs
        found["small_masks"] = found.pop("masks", None)

    is_grey = len(model.transform.image_mean) == 1
    has_roi_heads = hasattr(model, "roi_heads")
    with model.roi_heads.register_forward_hook(hold_back_masks) if has_roi_heads else nullcontext():
        (found,) = model([to_tensor(image.convert("L" if is_grey else "RGB"))])
    masks = keypoints = None
    if found.get("small_masks") is not None:
        masks = (
            paste_masks_in_image(mask[None], box[None], image.size[::-1])[0, 0] >= 0.5
            for mask, box in zip(found["small_masks"], found["boxes"])
        )
    if "keypoints" in found:
        keypoints = found["keypoints"].clone()
        keypoints[..., 2] = found["keypoints_scores"]
    return coco_annotations(found["labels"], found["scores"], found["boxes"], masks, keypoints)


def load_detectron2(checkpoint: Path, config: Path | None) -> Source:
    import detectron2
    from detectron2.checkpoint import DetectionCheckpointer

    config = config or checkpoint.with_name("config.yaml")
    if not config.is_file():
        sys.exit(f"error: {config} is not there. Name the model's YAML file with --config")
    model, predict = (build_from_lazy_config if is_lazy_config(config) else build_from_yacs)(config)
    # A LazyConfig's trainer saves OmegaConf's lists, which PyTorch refuses by default since 2.6.
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with requiring_every_weight(model):
        DetectionCheckpointer(model).load(str(checkpoint))

    def detect(photo: Path) -> list[dict[str, Any]]:
        found = predict(str(photo))["instances"].get_fields()
        boxes = found["pred_classes"], found["scores"], found["pred_boxes"].tensor
        return coco_annotations(*boxes, found.get("pred_masks"), found.get("pred_keypoints"))

    # That is the last stage of an R-CNN's box head, or a RetinaNet itself.
    *_, head = (part for part in model.modules() if hasattr(part, "test_score_thresh"))
    max_boxes = head.max_detections_per_image if head is model else head.test_topk_per_image
    limits = head.test_score_thresh, max_boxes
    return Source("detectron2", detectron2.__version__, *limits, detect, head.num_classes, model)


def build_from_yacs(config: Path) -> tuple[Any, Callable[[str], Any]]:
    """Detectron2's model with no weights yet, and a function that runs it on an image file."""
    from detectron2.config import get_cfg
    from detectron2.data.detection_utils import read_image
    from detectron2.engine import DefaultPredictor

    cfg = get_cfg()
    cfg.set_new_allowed(True)  # a training script may have added keys of its own
    cfg.merge_from_file(str(config))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""])
    predictor = DefaultPredictor(cfg)
    image_format = "L" if cfg.INPUT.FORMAT == "L" else "BGR"
    return predictor.model, lambda file: predictor(read_image(file, image_format))


def is_lazy_config(config: Path) -> bool:
    import yaml

    return config.suffix == ".py" or "model" in yaml.load(config.read_bytes(), yaml.BaseLoader)


def build_from_lazy_config(config: Path) -> tuple[Any, Callable[[str], Any]]:
    """The same for a LazyConfig, whose test mapper prepares the image."""
    from detectron2.config import LazyConfig, instantiate
    from omegaconf import OmegaConf

    cfg = LazyConfig.load(str(config)) if config.suffix == ".py" else load_saved_lazy_config(config)
    mapper = instantiate(OmegaConf.select(cfg, "dataloader.test.mapper"))
    if mapper is None:
        sys.exit(f"error: {config} has no dataloader.test.mapper to prepare the images with")
    model = instantiate(cfg.model).eval()
    return model, torch.no_grad()(lambda file: model([mapper({"file_name": file})])[0])


def load_saved_lazy_config(config: Path) -> Any:
    """The trainer's YAML has only the name of a lambda. Its code is in a pickle beside the file."""
    import yaml
    from omegaconf import OmegaConf

    lost, pickled = object(), Path(f"{config}.pkl")

    class Loader(yaml.UnsafeLoader):
        def find_python_name(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super().find_python_name(*arguments, **options)  # type: ignore[misc]
            except yaml.YAMLError:
                return lost

    def restore(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: restore(inner, f"{key}.{name}") for name, inner in value.items()}
        if isinstance(value, list):
            return [restore(inner, f"{key}.{index}") for index, inner in enumerate(value)]
        if value is not lost or not key.startswith(("model.", "dataloader.test.mapper")):
            return value
        if not pickled.is_file():
            sys.exit(f"error: {key} is code, so it needs the trainer's {pickled.name} beside it")
        return OmegaConf.select(pickle.loads(pickled.read_bytes()), key, throw_on_missing=True)

    # The rest comes from the YAML, which is what the import reads, and which may have been edited.
    saved = yaml.load(config.read_bytes(), Loader)
    sections = {name: restore(section, name) for name, section in saved.items()}
    return OmegaConf.create(sections, flags={"allow_objects": True})


def load_mmdetection(checkpoint: Path, config: Path | None) -> Source:
    import mmdet
    from mmdet.apis import inference_detector, init_detector

    is_version_2 = mmdet.__version__.startswith("2.")
    if is_version_2:
        from mmcv import Config
        from mmcv.runner import load_checkpoint
    else:
        from mmengine import Config
        from mmengine.runner import load_checkpoint

    with tempfile.TemporaryDirectory() as scratch:
        cfg = Config.fromfile(str(config or save_stored_config(checkpoint, Path(scratch))))
    # Without `cfg_options`, version 3 looks for a backbone, which a wrapped detector lacks.
    model = init_detector(cfg, device="cpu", **({} if is_version_2 else {"cfg_options": {}}))
    with requiring_every_weight(model):
        load_checkpoint(model, str(checkpoint), map_location="cpu")

    def detect(photo: Path) -> list[dict[str, Any]]:
        result = inference_detector(model, str(photo))
        if is_version_2:
            return annotations_by_class(*(result if isinstance(result, tuple) else [result]))
        found = result.pred_instances
        return coco_annotations(found.labels, found.scores, found.bboxes, found.get("masks"))

    # That is an R-CNN's ROI head, or a RetinaNet itself.
    owner = next(part for part in model.modules() if hasattr(part, "bbox_head"))
    limits = owner.test_cfg.score_thr, owner.test_cfg.max_per_img
    heads = (part for part in owner.bbox_head.modules() if hasattr(part, "num_classes"))
    return Source("mmdetection", mmdet.__version__, *limits, detect, next(heads).num_classes, model)


def import_modules(names: Iterable[str]) -> None:
    """Imports the user's modules, by their names or their files, so that they register parts."""
    for name in names:
        if name.endswith(".py"):
            sys.path.insert(0, str(Path(name).absolute().parent))
            name = Path(name).stem
        importlib.import_module(name)


def save_stored_config(checkpoint: Path, folder: Path) -> Path:
    """Writes out the configuration that MMDetection keeps in a checkpoint."""
    meta = torch.load(checkpoint, "cpu", pickle_module=pickle).get("meta", {})
    text = meta.get("cfg") or meta.get("config")
    if not text:
        sys.exit(f"error: {checkpoint} holds no configuration. Name its file with --config")
    path = folder / "stored_config.py"
    path.write_text(text, encoding="utf-8")
    return path


def annotations_by_class(boxes: Any, masks: Any = None) -> list[dict[str, Any]]:
    """The annotations for a result of MMDetection 2, which has a list for each class."""
    if isinstance(masks, tuple):  # Mask Scoring R-CNN adds the masks' own scores
        masks = masks[0]
    return [
        annotation
        for label, rows in enumerate(boxes)
        for annotation in coco_annotations(
            [label] * len(rows), rows[:, 4], rows[:, :4], masks[label] if masks else None
        )
    ]


@contextmanager
def requiring_every_weight(model: torch.nn.Module) -> Iterator[None]:
    """Stops if the body leaves a weight unloaded. The frameworks would run on random values."""
    for weight in model.parameters():
        weight.data.fill_(float("nan"))
    yield
    for name, weight in model.named_parameters():
        if torch.isnan(weight).any():
            sys.exit(f"error: the configuration needs {name}, and none in the checkpoint fits")


def coco_annotations(
    labels: Any, scores: Any, boxes: Any, masks: Any = None, keypoints: Any = None
) -> list[dict[str, Any]]:
    """One image's objects in COCO's form. The boxes come as corners."""
    objects: list[dict[str, Any]] = [
        {"category_id": int(label), "score": float(score), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for label, score, (x1, y1, x2, y2) in zip(labels, scores, boxes.tolist())
    ]
    for one, mask in zip(objects, () if masks is None else masks):
        one["segmentation"] = run_lengths(np.asarray(mask))
    for one, points in zip(objects, () if keypoints is None else keypoints):
        one["keypoints"] = points.flatten().tolist()
    return objects


def run_lengths(mask: Any) -> dict[str, Any]:
    """COCO's uncompressed RLE, which goes down the columns and starts with a run of zeros."""
    pixels = mask.astype(bool).ravel(order="F")
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, pixels.size]).tolist()}


@contextmanager
def exif_transposed(photo: Path) -> Iterator[tuple[Path, tuple[int, int]]]:
    """The photo or a turned copy, with its size. Not every framework's reader heeds EXIF."""
    with Image.open(photo) as image, tempfile.TemporaryDirectory() as scratch:
        if image.getexif().get(EXIF_ORIENTATION, 1) == 1:
            yield photo, image.size
            return
        # Pillow turns a TIFF as it loads it.
        turned: Any = image if image.format == "TIFF" else ImageOps.exif_transpose(image)
        turned = Image.fromarray(np.asarray(turned.convert("RGB")))  # with no metadata
        copy = Path(scratch, "upright.png")
        turned.save(copy, compress_level=1)
        yield copy, turned.size


def record(source: Source, photos: Iterable[Path]) -> dict[str, Any]:
    """The source's answers, as a COCO data set whose `category_id` is its own class number."""
    images, objects = [], []
    for number, photo in enumerate(photos, 1):
        with exif_transposed(photo) as (file, (width, height)):
            objects += [{"image_id": number, **one} for one in source.detect(file)]
        name = photo.as_posix()
        images.append({"id": number, "file_name": name, "width": width, "height": height})
    info = {
        "framework": source.framework,
        "version": str(source.version),
        "min_score": source.min_score,
        "max_boxes": source.max_boxes,
        "classes": source.classes,
    }
    return {"info": info, "images": images, "annotations": objects}


def photos_in(path: Path) -> list[Path]:
    """A file itself, or the images anywhere below a folder, but for hidden ones."""
    if path.is_file():
        return [path]
    photos = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not photos:
        sys.exit(f"error: {path} is neither a photo nor a folder of {', '.join(IMAGE_SUFFIXES)}")
    return photos


LOADERS = {
    "torchvision": load_torchvision,
    "detectron2": load_detectron2,
    "mmdetection": load_mmdetection,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("framework", choices=LOADERS)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("photos", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--config", type=Path, help="by default, the one that the trainer saved")
    parser.add_argument("--module", action="append", default=[], help="yours, to import first")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    arguments = parser.parse_args()
    if not arguments.checkpoint.is_file():
        sys.exit(f"error: {arguments.checkpoint} is not a file")

    photos = [photo for path in arguments.photos for photo in photos_in(path)]
    import_modules(arguments.module)
    source = LOADERS[arguments.framework](arguments.checkpoint, arguments.config)
    recording = record(source, photos)
    arguments.out.write_text(json.dumps(recording))
    print(f"Wrote {arguments.out}: {len(recording['annotations'])} objects in {len(photos)} photos")


if __name__ == "__main__":
    main()
