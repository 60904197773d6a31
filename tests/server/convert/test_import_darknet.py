"""Reading Darknet's files."""

import struct

import pytest
from torch.testing import assert_close

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.core.errors import ModelError
from testing import darknet
from testing.darknet import SMALL_CFG
from testing.server_process import roiserve_here


@pytest.fixture
def small(tmp_path):
    return darknet.write_small(tmp_path)


def test_crlf_comments_and_the_old_header_change_nothing(small, tmp_path):
    cfg, weights = small
    expected = from_darknet(cfg, weights, None, None)
    typed = SMALL_CFG.replace("=", " = ").replace("\n", " # why\r\n; aside\r\n")
    cfg.write_bytes(typed.encode("utf-8-sig"))
    weights.write_bytes(struct.pack("<4i", 0, 1, 0, 99) + weights.read_bytes()[20:])
    spec, detector = from_darknet(cfg, weights, None, None)
    assert spec == expected[0]
    assert_close(detector.state_dict(), expected[1].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[dropout]", "[reorg]", r"\[reorg\] on line \d+ is not supported"),
        ("activation=relu", "activation=mish", "has activation=mish"),
        ("layers=-4", "layers=-4\ngroups=2", "has groups=2"),
        ("layers=-4", "layers=40", r"line \d+ reads layer 40, but only 12 come before"),
        ("layers=-4", "layers=-40", r"line \d+ reads layer -40"),
        ("layers=-4", "layers=-1", "reads a yolo layer's output"),
        ("groups=8", "groups=8\nshare_index=0", "has share_index=0"),
        ("groups=8", "groups=8\nstride_x=2", "has stride_x=2"),
        ("width=96", "width=100", "a width and height that 32 divides"),
        ("filters=12\nsize=3", "filters=20000\nsize=63", "is cut short"),
        ("from=-3", "from=0", r"\(shortcut\) cannot take maps"),
        ("classes=2", "classes=3", "3 labels need 16"),
        ("mask=2,3", "mask=2,9", "for each anchor in its mask"),
        ("width=96", "width=wide", "has width=wide"),
        ("filters=12", "filters=24", "is cut short, or belongs to another configuration"),
        ("filters=12", "filters=6", r"holds [\d,]+ weights, but the layers need"),
    ],
)
def test_what_cannot_be_imported_is_named(small, tmp_path, old, new, cause):
    small[0].write_text(SMALL_CFG.replace(old, new))
    with pytest.raises(ModelError, match=cause):
        roiserve_here("import", *small, "--out", tmp_path / "it")
    assert not (tmp_path / "it").exists()
