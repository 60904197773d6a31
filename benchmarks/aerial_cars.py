"""Splits the aerial cars data set for training: python -m benchmarks.aerial_cars --help

The images and labels are from github.com/jekhor/aerial-cars-dataset. Many are frames of one video,
so the test split takes whole videos. All classes become one, `vehicle`.
"""

import shutil
from pathlib import Path

import typer

_TEST_PATTERNS = ("DJI_0762*", "DJI_0013*", "*.JPG")


def main(aerial_cars: Path, out: Path) -> None:
    """Writes OUT in YOLO's layout, with a train and a test folder."""
    for image in sorted(aerial_cars.iterdir()):
        if image.suffix.lower() not in (".jpg", ".png"):
            continue
        folder = out / ("test" if any(map(image.match, _TEST_PATTERNS)) else "train")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, folder / image.name)
        rows = [line.split() for line in image.with_suffix(".txt").read_text().splitlines()]
        lines = [" ".join(["0", *row[1:]]) for row in rows if row]
        (folder / f"{image.stem}.txt").write_text("\n".join(lines))
    (out / "classes.txt").write_text("vehicle\n")


if __name__ == "__main__":
    typer.run(main)
