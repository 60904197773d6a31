"""The TypeScript client, against the real server."""

import base64
import json
import os
import subprocess

import numpy as np
import pytest

from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens, load_tls
from roiserve_client import Client
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, ROOT, find_program
from testing.server_thread import real_source, scene, scripted


@pytest.mark.slow
def test_node(server, client, pem, folder_of, tmp_path):
    npm, picture = [find_program("npm"), "--prefix", ROOT / "clients" / "node"], photo(200, 150)
    result = client.detect(picture, min_score=0.1, max_boxes=5, labels=["red"])
    assert len(result.detections) == 5
    (tmp_path / "tokens").write_text("ours")
    tls = load_tls(pem.server, pem.server_key, pem.ca)
    with (
        scene(
            listening=PortSettings(tls=tls, tokens=Tokens(tmp_path / "tokens")), open_gate=True
        ) as s,
        scripted("UNAVAILABLE", "UNAVAILABLE") as (flaky, tries),
        scene(real_source(folder_of("whole"))) as whole,
        Client(whole.server.address) as whole_client,
    ):
        best = whole_client.detect(picture, min_score=0.05).detections[0]
        case = {
            "address": server.address,
            "secureAddress": s.server.address.replace("127.0.0.1", "localhost"),
            "flakyAddress": flaky,
            "wholeAddress": whole.server.address,
            "mask": base64.b64encode(best.mask.to_array().tobytes()).decode(),
            "keypoints": best.keypoints,
            "pem": list(map(str, (pem.ca, pem.client, pem.client_key))),
            "photo": base64.b64encode(encode(picture)).decode(),
            "bgr": base64.b64encode(np.array(picture)[..., ::-1].tobytes()).decode(),
            "expected": [[d.label, d.score, d.box.x1, d.box.y2] for d in result.detections],
            "digest": result.model_digest,
        }
        (tmp_path / "case.json").write_text(json.dumps(case))
        variables = os.environ | {"ROISERVE_TEST_CASE": str(tmp_path / "case.json")}
        for script in ("prepare", "test"):
            subprocess.run([*npm, "run", script], env=variables, check=True, timeout=PATIENCE)
    assert [round(remaining, -2) for remaining in tries] == [300] * 3
