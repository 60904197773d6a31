"""Starting each contender, giving it images, and weighing it."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing import connection
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import httpx

from benchmarks.compare.competitors import KEY
from roiserve.api.grpc.open_inference import inference_pb2
from roiserve_client import Client, Error

TUNED = "tuned"
"""Ends the name of a contender with tuned settings, and names the folder of its files."""
NAMES = {
    "roiserve-tuned": "roiserve, tuned and served",
    "openvino-tuned": "OpenVINO in int8, with the tuned settings",
    "roiserve-int8": "roiserve in int8, served",
    "roiserve-fp32": "roiserve in float32, served",
    "openvino-int8": "OpenVINO in int8, with no server",
    "openvino-fp32": "OpenVINO in float32, with no server",
    "triton": "ONNX Runtime in Triton's Python backend",
    "onnx": "ONNX Runtime behind LitServe",
    "eager": "torchvision behind LitServe",
}
_START_SECONDS = 300
_BUILD = Path(__file__).parents[2] / "build"
PEERS_PYTHON = str(_BUILD / "peers" / "bin" / "python")


class Round(NamedTuple):
    seconds: float
    latencies: Sequence[float]
    answers: Sequence[Any]
    """Our client's results, or a rival's arrays."""


Run = Callable[[Sequence[bytes], int], Round]
"""Sends each image once, from this many callers, who each wait for their answers."""


class Contender:
    """A process that is paused between its turns, so that it takes no time from the others."""

    def __init__(self, process: subprocess.Popen[bytes], run: Run) -> None:
        self._process, self._run = process, run

    def run(self, images: Sequence[bytes], callers: int) -> Round:
        self.signal(signal.SIGCONT)
        result = self._run(images, callers)
        self.signal(signal.SIGSTOP)
        return result

    def peak_megabytes(self) -> float:
        statuses = (
            Path(f"/proc/{pid}/status").read_text() for pid in _process_tree(self._process.pid)
        )
        return (
            sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6
        )

    def signal(self, number: int) -> None:
        for pid in _process_tree(self._process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)


@contextmanager
def running_contender(
    kind: str, folder: Path, images: Sequence[bytes], callers: int
) -> Iterator[Contender]:
    """From when it has answered every image once, so that no shape is new to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = dict(os.environ)
    if kind.endswith(TUNED):
        kind, folder = (
            {"roiserve-tuned": "roiserve-auto"}.get(kind, "openvino-int8"),
            folder / TUNED,
        )
    if kind.startswith("roiserve"):
        command = [sys.executable, "-m", "roiserve", "serve", f"{folder}/ours", f"--port={port}"]
        command += ["--metrics-port=0", "--device=cpu", f"--precision={kind.rpartition('-')[2]}"]
        run = _roiserve_runner(port)
    else:
        command = [
            PEERS_PYTHON,
            "-m",
            "benchmarks.compare.competitors",
            kind,
            str(folder),
            str(port),
        ]
        if kind.startswith("openvino"):
            run = _self_timed_runner(port)
        else:
            run = _concurrent_runner(
                _triton_client(port) if kind == "triton" else _http_client(port)
            )
        if kind == "triton":  # its binaries must find its own libraries, and this Python's
            own = next(_BUILD.glob("peers/lib/*/*/nvidia_pytriton.libs"))
            variables["LD_LIBRARY_PATH"] = f"{own}:{sysconfig.get_config_var('LIBDIR')}"
    with subprocess.Popen(command, env=variables, stdout=sys.stderr) as process:
        contender, give_up_at = Contender(process, run), time.monotonic() + _START_SECONDS
        try:
            while True:
                try:
                    contender.run(images, callers)
                    break
                except (OSError, Error, httpx.HTTPError, grpc.RpcError):
                    if process.poll() is not None or time.monotonic() > give_up_at:
                        raise
                    time.sleep(0.5)
            yield contender
        finally:
            contender.signal(signal.SIGKILL)


def _concurrent_runner(detect: Callable[[bytes], Any]) -> Run:
    def timed(image: bytes) -> tuple[float, Any]:
        sent = time.perf_counter()
        answer = detect(image)
        return time.perf_counter() - sent, answer

    def run(images: Sequence[bytes], callers: int) -> Round:
        with ThreadPoolExecutor(callers) as threads:
            began = time.perf_counter()
            latencies, answers = zip(*threads.map(timed, images), strict=True)
            return Round(time.perf_counter() - began, latencies, answers)

    return run


def _self_timed_runner(port: int) -> Run:
    """The rival decodes the images, and then times itself."""
    connect = cache(lambda: connection.Client(("127.0.0.1", port), authkey=KEY))

    def run(images: Sequence[bytes], callers: int) -> Round:
        connect().send((images, callers == 1))
        return Round(*connect().recv())

    return run


def _roiserve_runner(port: int) -> Run:
    def run(images: Sequence[bytes], callers: int) -> Round:
        # A client for each round: one that stayed would take the paused server for dead.
        with Client(f"127.0.0.1:{port}", timeout=3600, retry_for=0) as client:
            return _concurrent_runner(partial(client.detect, min_score=0.05))(images, callers)

    return run


def _http_client(port: int) -> Callable[[bytes], Any]:
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=3600)
    return lambda image: pickle.loads(
        client.post("/predict", files={"image": image}).raise_for_status().content
    )


def _triton_client(port: int) -> Callable[[bytes], Any]:
    """The protocol's own messages over gRPC, as Triton's client sends them."""
    channel = grpc.insecure_channel(
        f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500)]
    )
    infer = channel.unary_unary(
        "/inference.GRPCInferenceService/ModelInfer",
        inference_pb2.ModelInferRequest.SerializeToString,
        inference_pb2.ModelInferResponse.FromString,
    )

    def detect(image: bytes) -> Any:
        request = inference_pb2.ModelInferRequest(model_name="model", raw_input_contents=[image])
        request.inputs.add(name="image", datatype="UINT8", shape=[len(image)])
        return pickle.loads(infer(request).raw_output_contents[0])

    return detect


def _process_tree(pid: int) -> list[int]:
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += listing.read_text().split()
    return [pid, *(descendant for child in children for descendant in _process_tree(int(child)))]
