import numpy as np
import pytest

from roiserve.convert.export import export_folder
from roiserve.engines.factory import open_engine
from roiserve.engines.plan import PlanOptions
from roiserve.images.decoder import decode
from roiserve.store.folder import open_folder
from roiserve.training.recipe import apply_options
from testing.seeded import encode, photo, write_model

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.mark.slow
def test_a_light_mask_head_gives_the_same_masks_in_onnx_runtime(spec, tmp_path):
    folder = write_model(tmp_path / "it", apply_options(spec, None, None, masks=True))
    export_folder(open_folder(str(folder)), tmp_path / "exported")
    results = []
    for name in ("torch", "onnxruntime"):
        engine = open_engine(str(tmp_path / "exported"), "cpu", PlanOptions(name, "fp32"))
        results += engine.run([decode(encode(photo(160, 120)), engine.sizing)]).instances
    ours, theirs = (one[:5].extras["masks"] for one in results)
    assert ours.shape == (5, 28, 28)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
