"""`roiserve train`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from roiserve.cli.options import DeviceOption, OutOption
from roiserve.cli.process import tune_process

_MAX_SIZE = 4096


class Family(StrEnum):
    RFCN = "rfcn"
    DEFORMABLE_RFCN = "deformable-rfcn"
    FASTER_RCNN = "faster-rcnn"


def train(
    data: Annotated[Path, Argument(help="Photos, labelled as Pascal VOC, COCO, YOLO or labelme.")],
    out: OutOption,
    family: Annotated[
        Family | None, Option(help="The kind of detector. By default rfcn, or that of --from.")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="Passes over the photos. By default 6, or more for a few.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
    validation: Annotated[
        bool, Option(help="Keep some photos back, to report mAP on as training goes.")
    ] = True,
    device: DeviceOption = "auto",
    train_backbone: Annotated[
        bool | None,
        Option("--train-backbone/--freeze-backbone", help="By default it is trained on a GPU."),
    ] = None,
    cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            file_okay=False,
            help="Keep the CPU's cache of features here, for later runs too: 6 MB a photo.",
        ),
    ] = None,
    size: Annotated[
        int | None,
        Option(
            min=64,
            max=_MAX_SIZE,
            help="The longer side of the model's input. By default 576, or --tile if that is more.",
        ),
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            min=0,
            max=_MAX_SIZE,
            help="Train and serve on crops whose longer side spans this many of a photo's pixels.",
        ),
    ] = None,
    masks: Annotated[
        bool | None, Option(help="Learn masks too, from polygons or run lengths.")
    ] = None,
    start: Annotated[
        str | None,
        Option(
            "--from",
            metavar="MODEL",
            help="Start from a built-in or trained model, with its size, tile and masks.",
        ),
    ] = None,
) -> None:
    """Train a detector on a labelled folder. The same command resumes a stopped run."""
    from roiserve.engines.hardware import choose_device
    from roiserve.engines.trial.self_check import use_checked_kernels
    from roiserve.images.tiles import MIN_TILE
    from roiserve.training.run import Settings, train_model

    tune_process()
    where = choose_device(device)
    train_backbone = where.type == "cuda" if train_backbone is None else train_backbone
    if cache and (train_backbone or where.type == "cuda"):
        raise BadParameter(
            "features are cached only for a frozen backbone on a CPU", param_hint="--cache"
        )
    if tile and tile < MIN_TILE:
        raise BadParameter(f"it must be 0, or at least {MIN_TILE}", param_hint="--tile")
    if where.type == "cuda":
        use_checked_kernels(where, (family or Family.RFCN).value)
    settings = Settings(
        family=family.value if family else None,
        epochs=epochs,
        seed=seed,
        validate=validation,
        device=str(where),
        train_backbone=train_backbone,
        cache=cache,
        size=size,
        tile=tile,
        masks=masks,
        start=start,
    )
    train_model(data, out, settings)
    print(f"Wrote {out}. To serve it: roiserve serve {out.absolute()}")
