import re

import pytest

from roiserve.convert.importers.darknet.importer import from_darknet
from roiserve.core.errors import ModelError
from testing.darknet import SHORTCUTS_CFG, write_weights
from testing.mutations import mutations


def test_a_mutated_cfg_is_imported_or_explained(tmp_path):
    cfg, weights, refused = tmp_path / "a.cfg", tmp_path / "a.weights", 0
    cfg.write_text(SHORTCUTS_CFG)
    write_weights(cfg, weights)
    for data in mutations(SHORTCUTS_CFG, 200):
        cfg.write_bytes(data)
        try:
            from_darknet(cfg, weights, None, None)
        except ModelError:
            refused += 1
    assert 0 < refused < 200
    cfg.write_text(re.sub(r"classes ?= ?\d+", "classes=2000000000", SHORTCUTS_CFG))
    with pytest.raises(ModelError, match="classes=2000000000, which is not from 1 to 50,000"):
        from_darknet(cfg, weights, None, None)
