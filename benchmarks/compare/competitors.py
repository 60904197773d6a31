"""The servers and runtimes that roiserve is compared with.

build/peers/bin/python -m benchmarks.compare.competitors KIND FOLDER PORT

A server takes an image file's bytes, and answers with pickled arrays, so nothing is sent as text.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.compare import models
from benchmarks.compare.models import Arrays, Predict
from roiserve.system.allocator import keep_freed_memory

KEY = b"compare"


def eager(folder: Path) -> Predict:
    model = models.load(folder).to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def predict(image: Tensor) -> Arrays:
        return {name: values.numpy() for name, values in model([image])[0].items()}

    return predict


def in_onnx_runtime(folder: Path) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(folder / models.GRAPH, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(None, {"image": image.numpy()}), strict=True))


class _OpenVino:
    """The graph with no server, on images that are decoded already."""

    def __init__(self, graph: Path, floats: str, streams: int) -> None:
        import openvino

        threads = torch.get_num_threads()
        settings = {"INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": threads}
        model = openvino.Core().compile_model(graph, "CPU", settings | {"NUM_STREAMS": streams})
        self.settings = f"{floats} and {streams} stream{'s' * (streams > 1)}"
        self._queue = openvino.AsyncInferQueue(model, streams)
        self._names = ["boxes", "labels", "scores", "masks"][: len(model.outputs)]

    def run(self, images: Sequence[NDArray[Any]], one_at_a_time: bool) -> Any:
        """The seconds in all, each image's seconds, and each one's answer."""
        answers: list[Any] = [None] * len(images)
        seconds = [0.0] * len(images)

        def finish(request: Any, index: int) -> None:
            seconds[index] = time.perf_counter() - seconds[index]
            arrays = (tensor.data.copy() for tensor in request.output_tensors)
            answers[index] = dict(zip(self._names, arrays, strict=True))

        self._queue.set_callback(finish)
        started = time.perf_counter()
        for index, image in enumerate(images):
            seconds[index] = time.perf_counter()
            self._queue.start_async([image], index, share_inputs=True)
            if one_at_a_time:
                self._queue.wait_all()
        self._queue.wait_all()
        return time.perf_counter() - started, seconds, answers


def _openvino(graph: Path, precisions: Sequence[str], port: int) -> None:
    """Times each setting on the first images, and then runs the fastest for each kind of load."""
    os.environ["CI"] = "true"  # which turns its telemetry off
    counts = sorted({1, torch.get_num_threads()})
    candidates = [_OpenVino(graph, floats, count) for floats in precisions for count in counts]
    fastest: dict[bool, _OpenVino] = {}
    with Listener(("127.0.0.1", port), authkey=KEY) as listener, listener.accept() as connection:
        while True:
            files, alone = connection.recv()
            images = [models.decode(file).numpy() for file in files]
            if alone not in fastest:
                trial = images[: max(2 * counts[-1], len(images) // 4)]
                # They take turns, so that a slow spell cannot hide the best.
                rounds = [
                    [candidate.run(trial, alone)[0] for candidate in candidates] for _ in range(3)
                ]
                times = np.min(rounds, axis=0).tolist()
                fastest[alone] = candidates[int(np.argmin(times))]
                tried = {
                    candidate.settings: round(t, 2)
                    for candidate, t in zip(candidates, times, strict=True)
                }
                print(f"{graph.name}, seconds for {len(trial)} images: {tried}", flush=True)
            connection.send(fastest[alone].run(images, alone))


def _litserve(load: Callable[[Path], Predict], folder: Path, port: int) -> None:
    import litserve

    from benchmarks.compare.lit_api import Api

    server = litserve.LitServer(Api(load, folder), accelerator="cpu", timeout=False)
    server.run("127.0.0.1", port, log_level="error", generate_client_file=False)


def _triton(folder: Path, port: int) -> None:
    from pytriton.model_config import ModelConfig
    from pytriton.model_config import Tensor as Port
    from pytriton.triton import Triton, TritonConfig

    predict = in_onnx_runtime(folder)

    def infer(requests: list[Any]) -> list[Arrays]:
        answers = (predict(models.decode(request["image"].tobytes())) for request in requests)
        return [{"arrays": np.frombuffer(pickle.dumps(answer), np.uint8)} for answer in answers]

    only_grpc = {"allow_http": False, "allow_metrics": False, "grpc_address": "127.0.0.1"}
    with Triton(config=TritonConfig(grpc_port=port, **only_grpc)) as triton:
        inputs, outputs = ([Port(name=x, dtype=np.uint8, shape=(-1,))] for x in ("image", "arrays"))
        triton.bind("model", infer, inputs, outputs, config=ModelConfig(batching=False))
        triton.serve()


if __name__ == "__main__":
    kind, folder, port = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    keep_freed_memory()
    match kind:
        case "openvino-int8":
            _openvino(folder / models.INT8_GRAPH, ("f32", "bf16"), port)
        case "openvino-fp32":
            _openvino(folder / models.GRAPH, ("f32",), port)
        case "triton":
            _triton(folder, port)
        case _:
            _litserve(in_onnx_runtime if kind == "onnx" else eager, folder, port)
