"""Splits the aerial cars data set for training: python -m benchmarks.aerial_cars --help

The photos and labels are from github.com/jekhor/aerial-cars-dataset. Many are frames of one video,
so the test split takes whole videos. All classes become one, `vehicle`.
"""

import shutil
from pathlib import Path

import typer

_TEST_PATTERNS = ("DJI_0762*", "DJI_0013*", "*.JPG")


def main(aerial_cars: Path, out: Path) -> None:
    """Writes OUT in YOLO's layout, with a train and a test folder."""
    for photo in sorted(aerial_cars.iterdir()):
        if photo.suffix.lower() not in (".jpg", ".png"):
            continue
        folder = out / ("test" if any(map(photo.match, _TEST_PATTERNS)) else "train")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, folder / photo.name)
        rows = [line.split() for line in photo.with_suffix(".txt").read_text().splitlines()]
        lines = [" ".join(["0", *row[1:]]) for row in rows if row]
        (folder / f"{photo.stem}.txt").write_text("\n".join(lines))
    (out / "classes.txt").write_text("vehicle\n")


if __name__ == "__main__":
    typer.run(main)
