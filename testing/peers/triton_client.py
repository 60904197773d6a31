"""Calls a server through stock tritonclient, and prints what it got as JSON."""

import json
import sys
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import tritonclient.grpc as triton


def image_input(data):
    tensor = triton.InferInput("image", [1], "BYTES")
    return [tensor.set_data_from_numpy(np.array([data], dtype=object))]


def rows(result):
    boxes, scores, labels = map(result.as_numpy, ("boxes", "scores", "labels"))
    assert boxes.shape == (len(scores), 4)
    names = (name.decode() for name in labels)
    return list(zip(names, scores.tolist(), boxes.tolist(), strict=True))


def status(call, *arguments):
    try:
        call(*arguments)
    except triton.InferenceServerException as error:
        return error.status()


client, photo = triton.InferenceServerClient(sys.argv[1]), Path(sys.argv[2]).read_bytes()
streamed = SimpleQueue()
client.start_stream(lambda result, error: streamed.put(str(error) if error else rows(result)))
for data in (photo, b"hello", photo):
    client.async_stream_infer("seeded", image_input(data))
client.stop_stream()

plain = client.infer("seeded", image_input(photo), "1", request_id="mine", priority=1)
asked = [triton.InferRequestedOutput("scores")]
filters = {"min_score": 0.05, "max_boxes": 7, "labels": "red, blue"}
report = {
    "health": [client.is_server_live(), client.is_server_ready(), client.is_model_ready("second")],
    "unknown is ready": client.is_model_ready("other"),
    "server": client.get_server_metadata().name,
    "metadata": client.get_model_metadata("seeded", as_json=True),
    "config": client.get_model_config("seeded", as_json=True)["config"],
    "index": client.get_model_repository_index(as_json=True)["models"],
    "id": plain.get_response().id,
    "plain": rows(plain),
    "filtered": rows(client.infer("seeded", image_input(photo), parameters=filters)),
    "nothing": rows(client.infer("seeded", image_input(photo), parameters={"min_score": 1})),
    "scores": client.infer("seeded", image_input(photo), outputs=asked).as_numpy("scores").tolist(),
    "streamed": [streamed.get(timeout=60) for _ in range(3)],
    "statuses": [
        status(client.infer, "other", image_input(photo)),
        status(client.infer, "seeded", image_input(photo), "2"),
        status(client.infer, "seeded", image_input(b"hello")),
        status(client.load_model, "other"),
    ],
}
print(json.dumps(report))
