"""The two models that are compared, as torchvision has them, and in each rival's form."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.transform import resize_boxes
from torchvision.transforms.functional import to_tensor

Arrays = dict[str, NDArray[Any]]
"""`boxes`, `labels`, `scores` and any `masks`."""
Predict = Callable[[Tensor], Arrays]
PICKLE, GRAPH, INT8_GRAPH = "torchvision.pt", "torchvision.onnx", "openvino-int8.xml"
_ARITHMETIC_ON_BOXES = r"^(?!/backbone)(?!.*(Conv|Gemm|MatMul)).*"


def decode(data: bytes) -> Tensor:
    pixels: Tensor = to_tensor(Image.open(io.BytesIO(data)).convert("RGB"))
    return pixels


def load(folder: Path) -> FasterRCNN:
    """The model, which leaves its masks as 28 by 28 maps. Pasting them is not timed."""
    model = torch.load(folder / PICKLE, weights_only=False)  # this benchmark wrote it

    def scale_boxes(results: list[dict[str, Tensor]], sizes: Any, originals: Any) -> Any:
        for result, size, original in zip(results, sizes, originals, strict=True):
            result["boxes"] = resize_boxes(result["boxes"], size, original)
        return results

    model.transform.postprocess = scale_boxes
    return model.eval()


def export(folder: Path, example: Tensor) -> None:
    """torchvision's own export, which works for one image at a time."""
    model = load(folder)
    outputs = ["boxes", "labels", "scores", *["masks"] * model.roi_heads.has_mask()]
    torch.onnx.export(
        model,
        ([example],),
        folder / GRAPH,
        input_names=["image"],
        output_names=outputs,
        dynamic_axes={"image": [1, 2]} | {name: [0] for name in outputs},
        opset_version=17,
        dynamo=False,
    )


def quantise(folder: Path, images: Sequence[Path]) -> None:
    """NNCF's quantisation of the backbone, and of every convolution and fully connected layer."""
    os.environ["CI"] = os.environ["NNCF_CI"] = "true"  # which turns their telemetry off
    import nncf
    import openvino

    model = openvino.Core().read_model(folder / GRAPH).clone()  # which drops the loose nodes
    quantised = nncf.quantize(
        model,
        nncf.Dataset([decode(image.read_bytes()).numpy() for image in images]),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(images),
        ignored_scope=nncf.IgnoredScope(patterns=[_ARITHMETIC_ON_BOXES], validate=False),
    )
    openvino.save_model(quantised, folder / INT8_GRAPH, compress_to_fp16=False)


if __name__ == "__main__":
    import sys

    quantise(Path(sys.argv[1]), list(map(Path, sys.argv[2:])))
