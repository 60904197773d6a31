"""A real server on loopback, in a thread of this process, with stand-in engines."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from roiserve.api.ports import PortSettings
from roiserve.app import App
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import PlanOptions
from roiserve.service.admission import Limits
from roiserve.system.subprocesses import child_command
from roiserve_client import Client, Error
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import StandIn
from testing.seeded import encode
from testing.server_process import PATIENCE, Server, http_client, wait_until

LIMITS = Limits(requests=256, bytes=1 << 30)
# grpc.aio shares one poller among a process's loops, which it does not do reliably.
_LOOP = asyncio.new_event_loop()
_skipped_seconds = 0
_LOOP.time = lambda: time.monotonic() + _skipped_seconds
threading.Thread(target=_LOOP.run_forever, daemon=True).start()


def real_source(folder):
    """A folder's model, in PyTorch. Batches of 2 take under a third of the default's warm-up."""
    return named_source(str(folder), PlanOptions("torch", "fp32", batch_size=2))


def in_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _LOOP)


def skip_time(seconds):
    """Moves the servers' timers on, and returns once those that were due have acted."""

    async def skip():
        global _skipped_seconds
        _skipped_seconds += seconds
        for _ in range(10):  # a timer wakes a task, which may wake another
            await asyncio.sleep(0)

    in_loop(skip()).result(PATIENCE)


@cache
def image(width):
    return encode(Image.new("RGB", (width, 100)))


class Scene:
    """A running server's parts, a client of it, and ways to fill its queue in a known order."""

    def __init__(self, sources, app, addresses, channel, client, callers):
        self.model, self.server = sources[0], Server(*addresses)
        self.scheduler, self.front_ends = app.scheduler, app.front_ends
        self.service = None if app.front_ends else app.service
        self.channel, self.client, self.callers = channel, client, callers
        self.jobs, run = 0, self.scheduler.run

        def run_and_count(job):
            self.jobs += 1
            return run(job)

        self.scheduler.run = run_and_count

    def value(self, name, **labels):
        return self.service.registry.get_sample_value(name, labels) or 0

    def send(self, width, model="gated", timeout=None):
        """Through a bare channel, so that nothing is tried again, and the call can be cancelled."""
        call = self.channel.unary_unary(
            f"/{SERVICE}/Detect",
            messages.DetectRequest.SerializeToString,
            messages.DetectResponse.FromString,
        )
        return call.future(messages.DetectRequest(image=image(width), model=model), timeout)

    def send_batch(self, images):
        """In one call, which our client would split."""
        call = self.channel.unary_unary(
            f"/{SERVICE}/BatchDetect",
            messages.BatchDetectRequest.SerializeToString,
            messages.BatchDetectResponse.FromString,
        )
        return call.future(messages.BatchDetectRequest(requests=[{"image": x} for x in images]))

    def queue(self, *widths, model="gated", timeout=None):
        """Sends each once the one before has been queued."""
        calls = []
        for width in widths:
            before = self.jobs
            calls.append(self.send(width, model, timeout))
            wait_until(lambda before=before: self.jobs > before and self.model.batches)
            in_loop(asyncio.sleep(0)).result()  # the step that counted the image also queues it
        return calls


@contextmanager
def scene(
    *sources,
    devices=("cpu",),
    listening=None,
    open_gate=False,
    named=True,
    find_sources=tuple,
    front_ends=0,
    **limits,
):
    """Serves `sources`, or one `StandIn`, for the block. Yields the `Scene`.

    A stand-in's batches wait until its `gate` is set, which `open_gate` does at the start. `limits`
    are fields of `Limits`.
    """
    sources, started, stop = sources or [StandIn()], Future(), asyncio.Event()
    command = child_command("roiserve.cli.front_end", "0", "0")
    limits = LIMITS._replace(**limits)
    app = App(
        sources if named else (), devices, limits, PATIENCE, find_sources, front_ends, command
    )

    async def serve():
        async with app.listening(listening or PortSettings(http_port=0)) as open_ports:
            await app.scheduler.model_manager.load()
            started.set_result(await open_ports())
            await stop.wait()

    served = in_loop(serve())
    served.add_done_callback(lambda _: started.done() or started.set_exception(served.exception()))
    addresses = started.result(PATIENCE)
    for source in sources if open_gate else ():
        source.gate.set()
    with (
        ThreadPoolExecutor(16) as callers,
        grpc.insecure_channel(addresses.grpc) as channel,
        Client(addresses.grpc, retry_for=0) as client,
    ):
        opened = Scene(sources, app, addresses, channel, client, callers)
        opened.stop = lambda: _LOOP.call_soon_threadsafe(stop.set)
        try:
            yield opened
        finally:
            for source in (one for one in sources if isinstance(one, StandIn)):
                source.gate.set()
                source.warm_up_gate.set()
            opened.stop()
    served.result(PATIENCE)


@contextmanager
def http_scene(*sources, **settings):
    """A scene with an HTTP client, `http`, and `post`, which sends an image to /v1/detect."""
    with scene(*sources, **settings) as s, http_client(s.server.http_url) as s.http:
        s.post = lambda data, **query: s.http.post("v1/detect", content=data, params=query)
        yield s


def widths(calls):
    return [call.result().width for call in calls]


def health_of(channel, service=""):
    status = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status.status)


@contextmanager
def fails(code, match=None):
    with pytest.raises(Error, match=match) as failure:
        yield
    assert failure.value.code.name == code


@contextmanager
def scripted(*codes):
    """A server that fails with these codes, and then succeeds. Notes each call's time left.

    A stream's eleventh frame gets UNAVAILABLE.
    """
    remaining, script = [], iter(codes)

    def detect(_, context):
        remaining.append(context.time_remaining())
        if code := next(script, None):
            context.abort(grpc.StatusCode[code], "scripted")
        return b""

    def stream(frames, context):
        for number, _ in enumerate(frames):
            if number == 10:
                context.abort(grpc.StatusCode.UNAVAILABLE, "scripted")
            yield b""

    methods = {
        "Detect": grpc.unary_unary_rpc_method_handler(detect),
        "StreamDetect": grpc.stream_stream_rpc_method_handler(stream),
    }
    server = grpc.server(
        ThreadPoolExecutor(1),
        [grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=[("grpc.max_receive_message_length", -1)],
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address, remaining
    finally:
        server.stop(None)


@contextmanager
def under_load(call, callers=4):
    """Yields the list of all the results. A call that fails, fails the test."""
    results, done = [], threading.Event()

    def keep_calling():
        while not done.is_set():
            results.append(call())

    with ThreadPoolExecutor(callers) as threads:
        loops = [threads.submit(keep_calling) for _ in range(callers)]
        try:
            wait_until(lambda: results or any(loop.done() for loop in loops))
            yield results
        finally:
            done.set()
    for loop in loops:
        loop.result()
