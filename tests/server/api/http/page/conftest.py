"""A real Chromium. With SCREENSHOTS set to a folder, the tests save their views there."""

import numpy as np
import pytest

from roiserve.core.instances import Instances
from testing.browser import (
    chromium,
    reused_pages,
)
from testing.page import NAMES, OBJECTS
from testing.server_thread import scene


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def stand_in():
    """A server whose model finds `OBJECTS`, or else one box as wide as the image."""
    with scene(open_gate=True) as s:
        for width, rows in OBJECTS.items():
            classes, scores, boxes = zip(*rows, strict=True)
            columns = np.float32(boxes), np.float32(scores), np.array(classes)
            s.model.answers[width] = Instances(*columns, NAMES)
        yield s


@pytest.fixture(scope="module")
def load_page(browser, stand_in):
    with reused_pages(browser, stand_in.server.http_url) as load:
        yield load


@pytest.fixture
def device():
    return "desktop"


@pytest.fixture
def page(load_page, device):
    return load_page(device)


@pytest.fixture
def held(stand_in):
    """The model answers nothing until this is set."""
    stand_in.model.gate.clear()
    yield stand_in.model.gate
    stand_in.model.gate.set()
