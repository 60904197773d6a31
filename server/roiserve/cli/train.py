"""`roiserve train`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from roiserve.cli.options import (
    BandsOption,
    DataArgument,
    DeviceOption,
    OutOption,
    RangeOption,
    announce_folder,
    decode_options,
)
from roiserve.cli.process_setup import tune_process
from roiserve_common.tiles import MIN_TILE

_MAX_SIZE = 4096


class Family(StrEnum):
    RFCN = "rfcn"
    DEFORMABLE_RFCN = "deformable-rfcn"
    FASTER_RCNN = "faster-rcnn"


def _model_option(help: str, *names: str, **rules: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="The model", **rules)


def _run_option(help: str, *names: str, **rules: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="The run", **rules)


def train(
    data: DataArgument,
    out: OutOption,
    family: Annotated[Family | None, _model_option("By default rfcn.")] = None,
    size: Annotated[
        int | None,
        _model_option(
            "The input's longer side. By default 576, or --tile if that is more.",
            min=64,
            max=_MAX_SIZE,
        ),
    ] = None,
    tile: Annotated[
        int | None,
        _model_option(
            "Train and serve on crops of N pixels, for small objects.", min=0, max=_MAX_SIZE
        ),
    ] = None,
    masks: Annotated[
        bool | None, _model_option("Learn masks from polygons or run lengths.")
    ] = None,
    start: Annotated[
        str | None,
        _model_option(
            "Start from a built-in or trained model, and take its settings.",
            "--from",
            metavar="MODEL",
        ),
    ] = None,
    bands: BandsOption = None,
    sample_range: RangeOption = None,
    epochs: Annotated[
        int | None, _run_option("Passes over the photos. By default 6, or more for a few.", min=1)
    ] = None,
    seed: Annotated[int, _run_option("For the random numbers.", min=0, max=2**31)] = 0,
    validation: Annotated[bool, _run_option("Keep photos back to report mAP on.")] = True,
    train_backbone: Annotated[
        bool | None,
        _run_option(
            "By default it is trained only on a GPU.", "--train-backbone/--freeze-backbone"
        ),
    ] = None,
    cache: Annotated[
        Path | None,
        _run_option(
            "Keep a CPU's features here for later runs, at 6 MB per photo.",
            metavar="DIR",
            file_okay=False,
        ),
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Train a detector on a labelled folder. The same command resumes a stopped run."""
    from roiserve.engines.autotune.self_check import select_kernels
    from roiserve.engines.hardware import choose_device
    from roiserve.training.run import Settings, train_model

    tune_process()
    target = choose_device(device)
    train_backbone = target.type == "cuda" if train_backbone is None else train_backbone
    if cache and (train_backbone or target.type == "cuda"):
        raise BadParameter(
            "features are cached only for a frozen backbone on a CPU", param_hint="--cache"
        )
    if tile and tile < MIN_TILE:
        raise BadParameter(f"it must be 0, or at least {MIN_TILE}", param_hint="--tile")
    if target.type == "cuda":
        select_kernels(target, (family or Family.RFCN).value)
    settings = Settings(
        family=family.value if family else None,
        epochs=epochs,
        seed=seed,
        validate=validation,
        device=str(target),
        train_backbone=train_backbone,
        cache=cache,
        size=size,
        tile=tile,
        decode_options=decode_options(bands, sample_range),
        masks=masks,
        start=start,
    )
    train_model(data, out, settings)
    announce_folder(out)
