"""Calls a server through stock tritonclient.http, and prints what it got as JSON."""

import base64
import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.http as triton


def image_input(data, is_binary=True):
    tensor = triton.InferInput("image", [1], "BYTES")
    return [tensor.set_data_from_numpy(np.array([data], dtype=object), is_binary)]


def rows(result):
    boxes, scores, labels = map(result.as_numpy, ("boxes", "scores", "labels"))
    assert boxes.shape == (len(scores), 4)
    names = (name.decode() if isinstance(name, bytes) else name for name in labels)
    return list(zip(names, scores.tolist(), boxes.tolist(), strict=True))


def failure(call, *arguments):
    try:
        call(*arguments)
    except triton.InferenceServerException as error:
        return error.status(), error.message()


client, photo = triton.InferenceServerClient(sys.argv[1]), Path(sys.argv[2]).read_bytes()
plain = client.infer("seeded", image_input(photo), "1", request_id="mine", priority=1)
mixed = [
    triton.InferRequestedOutput(name, binary_data=name == "scores")
    for name in ("labels", "scores", "boxes")
]
filters = {"min_score": 0.05, "max_boxes": 7, "labels": "red, blue"}
report = {
    "health": [client.is_server_live(), client.is_server_ready(), client.is_model_ready("second")],
    "index": client.get_model_repository_index(),
    "unknown is ready": client.is_model_ready("other"),
    "server": client.get_server_metadata(),
    "metadata": client.get_model_metadata("seeded"),
    "config": client.get_model_config("seeded"),
    "id": plain.get_response()["id"],
    "plain": [
        rows(plain),
        rows(client.infer("seeded", image_input(photo), outputs=mixed)),
        rows(client.infer("seeded", image_input(base64.b64encode(photo), is_binary=False))),
        rows(client.async_infer("seeded", image_input(photo)).get_result()),
    ],
    "filtered": rows(client.infer("seeded", image_input(photo), parameters=filters)),
    "nothing": rows(client.infer("seeded", image_input(photo), parameters={"min_score": 1})),
    "failures": [
        failure(client.infer, "other", image_input(photo)),
        failure(client.infer, "seeded", image_input(photo), "2"),
        failure(client.infer, "seeded", image_input(b"hello")),
    ],
}
print(json.dumps(report))
