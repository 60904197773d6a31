"""The architecture guide's instance head, through an engine and the Open Inference Protocol."""

import base64
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pytest
from torch import Tensor

from roiserve.core.instances import ExtraOutput
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import PlanOptions
from roiserve.models.families import FAMILIES, build_trained
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.models.two_stage.instance_heads import InstanceHead
from testing.seeded import encode, photo
from testing.server_process import ROOT, http_client
from testing.server_thread import scene

pytestmark = pytest.mark.usefixtures("seeded_hub")
PHOTO = encode(photo(256, 192))


@pytest.fixture(autouse=True)
def with_the_guides_head(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    names = {kind.__name__: kind for kind in (Any, ExtraOutput, InstanceHead, Tensor)}
    exec(code, names)

    def build(spec):
        stages = dict(build_trained(spec).named_children())
        return TwoStageDetector(**stages, instance_heads=[names["CentreHead"]()])

    monkeypatch.setitem(FAMILIES, "rfcn", replace(FAMILIES["rfcn"], build=build))


def test_on_a_cpu_behind_the_open_inference_protocol(model_folder):
    data = [base64.b64encode(PHOTO).decode()]
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]}
    source = named_source(str(model_folder), PlanOptions("torch", "fp32"))
    with scene(source) as s, http_client(s.server.http_url) as http:
        declared = http.get("v2/models/seeded").json()["outputs"][-1]
        outputs = http.post("v2/models/seeded/infer", json=request).json()["outputs"]
    assert declared == {"name": "centres", "datatype": "FP32", "shape": [-1, 2]}
    arrays = {one["name"]: np.reshape(one["data"], one["shape"]) for one in outputs}
    centres = (arrays["boxes"][:, :2] + arrays["boxes"][:, 2:]) / 2
    assert len(centres) > 3
    np.testing.assert_allclose(arrays["centres"], centres / 2, atol=1e-3)  # the model sees half
