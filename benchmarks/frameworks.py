"""Each built-in kind of network, served, beside its own framework.

    python -m benchmarks.frameworks IMAGE [KIND...]

The models are the zoos' full-size ones with seeded weights. It needs `make frameworks`, and for
ConvNeXt also build/mmpretrain, as testing/peers/record_whole.py says.

We are timed over gRPC, with one caller. Each framework runs its usual prediction call, in the
faster of two memory layouts. Deformable pooling is left out, since MMCV cannot run it on a CPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer

from benchmarks.server import Server
from benchmarks.timing import describe_machine
from roiserve_client import Client

_ROOT = Path(__file__).parents[1]
_KINDS = {
    "C4": ("detectron2", "COCO-Detection/faster_rcnn_R_50_C4_1x"),
    "DC5": ("detectron2", "COCO-Detection/faster_rcnn_R_50_DC5_1x"),
    "RetinaNet": ("detectron2", "COCO-Detection/retinanet_R_50_FPN_1x"),
    "Deformable": ("mmdetection", "dcn/cascade-rcnn_r50-dconv-c3-c5_fpn_1x_coco"),
    "Modulated": ("mmdetection", "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco"),
    "Swin": ("mmdetection", "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco"),
    "ConvNeXt": ("mmdetection", "convnext/mask-rcnn_convnext-t-p4-w7_fpn_amp-ms-crop-3x_coco"),
    "Soft-NMS": ("mmdetection", "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco"),
    "Seesaw": ("mmdetection", "seesaw_loss/mask-rcnn_r50_fpn_seesaw-loss_random-ms-2x_lvis-v1"),
    "Sigmoid": ("mmdetection", "v3det/faster_rcnn_r50_fpn_8x4_sample1e-3_mstrain_v3det_2x"),
    "Mask-Scoring": ("mmdetection", "ms_rcnn/ms-rcnn_r50_fpn_1x_coco"),
    "PAFPN": ("mmdetection", "pafpn/faster-rcnn_r50_pafpn_1x_coco"),
}
_Run = Callable[[], tuple[float, int]]
"""Detects in the image once, and gives the seconds and the number of objects."""


@contextmanager
def _in_framework(framework: str, config: str, folder: Path, image: Path) -> Iterator[_Run]:
    """Also saves the model in `folder`."""
    script = _ROOT / "testing/peers/timed_zoo_model.py"
    command = [_ROOT / "build" / framework / "bin/python", script, framework, config, folder, image]
    variables = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    if "convnext" in config:
        variables["PYTHONPATH"] = str(_ROOT / "build/mmpretrain")
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=variables,
    ) as process:
        assert process.stdin
        assert process.stdout
        requests, replies = process.stdin, process.stdout
        if "ready\n" not in iter(replies.readline, ""):
            raise SystemExit(f"{framework} could not build {config}")

        def run() -> tuple[float, int]:
            print(file=requests, flush=True)
            seconds, objects = replies.readline().split()
            return float(seconds), int(objects)

        yield run


@contextmanager
def _served(folder: Path, image: Path) -> Iterator[_Run]:
    out, file = folder / "imported", image.read_bytes()
    command = [sys.executable, "-m", "roiserve", "import", f"{folder}/model.pth", f"--out={out}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with Server(out, "--precision=fp32") as server, Client(server.address) as client:
        (model,) = client.list_models()

        def run() -> tuple[float, int]:
            started = time.perf_counter()
            result = client.detect(file, min_score=model.min_score)
            return time.perf_counter() - started, len(result.detections)

        yield run


def _compare(kind: str, image: Path, rounds: int) -> str:
    framework, config = _KINDS[kind]
    with (
        tempfile.TemporaryDirectory() as folder,
        _in_framework(framework, config, Path(folder), image) as run_theirs,
        _served(Path(folder), image) as run_ours,
    ):
        run_ours()
        turns = [(run_theirs(), run_ours()) for _ in range(rounds)]
    ratios = [theirs[0] / ours[0] for theirs, ours in turns]
    their_seconds, our_seconds = (median(turn[side][0] for turn in turns) for side in (0, 1))
    (_, their_objects), (_, our_objects) = turns[0]
    return (
        f"| {kind} | {framework} | {their_objects}, {our_objects} | {their_seconds:.2f} | "
        f"{our_seconds:.2f} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
    )


def main(
    image: Path, kinds: Annotated[list[str] | None, typer.Argument()] = None, rounds: int = 3
) -> None:
    if unknown := set(kinds or ()) - _KINDS.keys():
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(_KINDS)}")
    print(describe_machine(torch.device("cpu")))
    print("| Kind | Framework | Objects | Its seconds | Ours | Our throughput over its |")
    for kind in kinds or _KINDS:
        print(_compare(kind, image.absolute(), rounds), flush=True)


if __name__ == "__main__":
    typer.run(main)
