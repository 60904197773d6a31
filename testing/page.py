"""What the page's tests show it, and how they read it."""

import numpy as np
from PIL import Image

from testing.browser import (
    choose,
    expect,
    settle,
)
from testing.seeded import encode, photo

JPEG = encode(photo(400, 300), "JPEG")
TIMES = "\N{MULTIPLICATION SIGN}"
NAMES = ("dog", "bicycle", "car", "traffic light")
# A stand-in model knows an image by its width. These rows are a class, a score and a box.
STREET, MOSAIC, AERIAL = 768, 1200, 2400
OBJECTS = {
    STREET: [
        (0, 0.96, [130, 200, 320, 540]),
        (1, 0.89, [115, 130, 570, 440]),
        (3, 0.84, [740, 0, 768, 60]),  # in the corner, and narrower than its caption
        (2, 0.3, [460, 80, 690, 170]),
    ],
    MOSAIC: [
        (n % 3, 0.99 - n / 100, np.add([30, 50, 180, 160], [n % 6 * 200, n // 6 * 180] * 2))
        for n in range(29)
    ],
    AERIAL: [(0, 0.9, [200, 200, 1400, 1200]), (2, 0.8, [1800, 1300, 1840, 1330])],
}


def grey(width):
    return encode(Image.new("RGB", (width, width * 3 // 4), "grey"), "JPEG")


def show(page, width):
    choose(page, grey(width))
    expect_image(page, f"a.jpg {width} {TIMES}")


def expect_image(page, caption):
    """Waits for a result, with which the caption gains the image's size."""
    expect(page.locator("figcaption")).to_contain_text(caption)
    settle(page)


def listed(page):
    return page.locator("#objects li span:first-child").all_text_contents()
