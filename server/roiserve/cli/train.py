"""`roiserve train`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roiserve.allocator import keep_freed_memory


def train(
    data: Annotated[Path, Argument(help="A Pascal VOC folder, with a trainval or train split.")],
    out: Annotated[Path, Option(metavar="DIR", file_okay=False, help="The model folder to write.")],
    epochs: Annotated[int, Option(min=1, help="Passes over the photos.")] = 6,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
    cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            file_okay=False,
            help="Keep the backbone's features here, for later runs too. They take 6 MB a photo.",
        ),
    ] = None,
) -> None:
    """Train an R-FCN's neck and heads on the CPU. The same command resumes a stopped run."""
    from roiserve.training.run import train_model

    keep_freed_memory()
    train_model(data, out, epochs=epochs, seed=seed, cache_folder=cache)
    print(f"Wrote {out}. To serve it: roiserve serve {out.absolute()}")
