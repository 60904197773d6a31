"""The mock refuses what CUDA refuses, and allows what it allows.

These call the runtime directly, since PyTorch makes checks of its own first, and does not recover
from every failed capture. The error codes are those of NVIDIA's `driver_types.h`.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

import pytest

from testing.mock_cuda.counters import VIOLATION_PREFIX, counting, violations_in

pytestmark = pytest.mark.mock_cuda(gpus=2, mebibytes=100, allow_violations=True)

cuda = ctypes.CDLL(None)
MIB = 1 << 20
LEGACY = c_void_p(0)
BLOCKING, NON_BLOCKING = 0, 1
EXTERNAL = 1
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
OK, INVALID_VALUE, NO_MEMORY, INVALID_CONFIGURATION, INVALID_DEVICE = 0, 1, 2, 9, 101
INVALID_HANDLE, ILLEGAL_STATE, NOT_SUPPORTED = 400, 401, 801
UNSUPPORTED, INVALIDATED, MERGE, UNMATCHED, UNJOINED = range(900, 905)
ISOLATION, IMPLICIT, CAPTURED_EVENT, WRONG_THREAD = range(905, 909)


class Dim3(ctypes.Structure):
    _fields_ = (("x", c_uint), ("y", c_uint), ("z", c_uint))


def made(function, *arguments):
    """Calls a function whose first parameter receives a handle or an address."""
    result = c_void_p()
    assert function(byref(result), *arguments) == OK
    return result


def new_stream(flags=NON_BLOCKING):
    return made(cuda.cudaStreamCreateWithFlags, flags)


def recorded(stream):
    event = made(cuda.cudaEventCreateWithFlags, 0)
    assert cuda.cudaEventRecord(event, stream) == OK
    return event


def wait(stream, for_stream):
    return cuda.cudaStreamWaitEvent(stream, recorded(for_stream), 0)


def on_device(size=64):
    return made(cuda.cudaMalloc, c_size_t(size))


def pinned():
    return made(cuda.cudaHostAlloc, c_size_t(64), 0)


def launch(stream, grid=(1, 1, 1), block=(1, 1, 1), shared_bytes=0, kernel=1):
    shape = (Dim3(*grid), Dim3(*block))
    return cuda.cudaLaunchKernel(c_void_p(kernel), *shape, None, c_size_t(shared_bytes), stream)


def copy(target, source, stream):
    return cuda.cudaMemcpyAsync(target, source, c_size_t(64), 4, stream)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextmanager
def capturing(stream, mode=THREAD_LOCAL):
    """Gives `status` and `graph` at the end, and checks that a refusal was reported."""
    capture = SimpleNamespace(graph=c_void_p())
    with counting() as counts:
        assert cuda.cudaStreamBeginCapture(stream, mode) == OK
        try:
            yield capture
        finally:
            capture.status = cuda.cudaStreamEndCapture(stream, byref(capture.graph))
    assert bool(capture.graph) == (capture.status == OK)
    assert counts.captures == (capture.status == OK)
    assert counts.violations or capture.status == OK
    capture.violations = counts.violations


def instantiated(capture):
    return made(cuda.cudaGraphInstantiateWithFlags, capture.graph, c_size_t(0))


def empty_graph():
    with capturing(new_stream()) as capture:
        pass
    return instantiated(capture)


@contextmanager
def current_device(index):
    assert cuda.cudaSetDevice(index) == OK
    try:
        yield
    finally:
        cuda.cudaSetDevice(0)


@pytest.fixture
def stream():
    return new_stream()


UNSAFE_CALLS = {  # each with what makes its arguments, before the capture
    "cudaMalloc": lambda: (byref(c_void_p()), c_size_t(64)),
    "cudaFree": lambda: (on_device(),),
    "cudaHostAlloc": lambda: (byref(c_void_p()), c_size_t(64), 0),
    "cudaFreeHost": lambda: (pinned(),),
    "cudaMemcpy": lambda: (pinned(), on_device(), c_size_t(64), 4),
    "cudaStreamSynchronize": lambda: (new_stream(),),
    "cudaStreamQuery": lambda: (new_stream(),),
    "cudaEventSynchronize": lambda: (recorded(new_stream()),),
    "cudaEventQuery": lambda: (recorded(new_stream()),),
    "cudaGraphExecDestroy": lambda: (empty_graph(),),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNSAFE_CALLS)
def test_capture_modes_decide_who_may_make_an_unsafe_call(stream, name):
    def is_allowed(capture_mode, thread_mode, is_own_thread):
        def call():
            mode = c_int(thread_mode)
            cuda.cudaThreadExchangeStreamCaptureMode(byref(mode))
            status = cuda[name](*arguments)
            cuda.cudaThreadExchangeStreamCaptureMode(byref(mode))
            return status

        arguments = UNSAFE_CALLS[name]()
        with capturing(stream, capture_mode) as capture:
            status = call() if is_own_thread else on_another_thread(call)
        assert (status, capture.status) in {(OK, OK), (UNSUPPORTED, INVALIDATED)}
        return status == OK

    modes = (GLOBAL, THREAD_LOCAL, RELAXED)
    pairs = [(capture_mode, thread_mode) for capture_mode in modes for thread_mode in modes]
    refused_here = {pair for pair in pairs if not is_allowed(*pair, is_own_thread=True)}
    refused_elsewhere = {pair for pair in pairs if not is_allowed(*pair, is_own_thread=False)}
    assert refused_here == {pair for pair in pairs if RELAXED not in pair}
    assert refused_elsewhere == {(GLOBAL, GLOBAL)}


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda stream: cuda.cudaStreamSynchronize(stream), UNSUPPORTED),
        (lambda stream: cuda.cudaStreamQuery(stream), UNSUPPORTED),
        (lambda stream: cuda.cudaDeviceSynchronize(), UNSUPPORTED),
        (lambda stream: cuda.cudaEventSynchronize(recorded(stream)), CAPTURED_EVENT),
        (lambda stream: cuda.cudaEventQuery(recorded(stream)), CAPTURED_EVENT),
        (lambda stream: wait(stream, new_stream()), ISOLATION),
        (lambda stream: wait(LEGACY, stream), IMPLICIT),
        (lambda stream: cuda.cudaGraphLaunch(empty_graph(), stream), UNSUPPORTED),
        (lambda stream: copy(on_device(), bytes(64), stream), UNSUPPORTED),
        (lambda stream: copy(ctypes.create_string_buffer(64), on_device(), stream), UNSUPPORTED),
    ],
    ids=[
        *("stream sync", "stream query", "device sync", "event sync", "event query"),
        *("wait for outside", "legacy fork", "replay", "pageable upload", "pageable download"),
    ],
)
def test_some_calls_spoil_even_a_relaxed_capture_from_any_thread(stream, call, error):
    for run in (lambda: call(stream), lambda: on_another_thread(lambda: call(stream))):
        with counting() as counts:
            assert cuda.cudaStreamBeginCapture(stream, RELAXED) == OK
            statuses = [run(), launch(stream), cuda.cudaStreamEndCapture(stream, byref(c_void_p()))]
        assert statuses == [error, INVALIDATED, INVALIDATED]
        assert len(counts.violations) == 1
        assert launch(stream) == OK


def test_a_capture_allows_queued_work_and_other_threads_work(stream):
    device, host, outside = on_device(), pinned(), recorded(new_stream())
    with capturing(stream) as capture:
        assert launch(stream) == OK
        assert copy(device, host, stream) == copy(host, device, stream) == OK
        assert cuda.cudaMemsetAsync(device, 0, c_size_t(64), stream) == OK
        assert cuda.cudaStreamWaitEvent(stream, outside, EXTERNAL) == OK
        assert on_another_thread(lambda: launch(new_stream())) == OK
        assert on_another_thread(lambda: launch(LEGACY)) == OK
    assert (capture.status, capture.violations) == (OK, [])


def test_another_device_may_be_synchronised_during_a_capture(stream):
    with capturing(stream) as capture:
        assert (
            on_another_thread(lambda: cuda.cudaSetDevice(1) or cuda.cudaDeviceSynchronize()) == OK
        )
    assert (capture.status, capture.violations) == (OK, [])


def test_the_legacy_stream_cannot_be_captured_or_used_beside_a_blocking_one():
    assert cuda.cudaStreamBeginCapture(LEGACY, RELAXED) == UNSUPPORTED
    with capturing(new_stream(BLOCKING), RELAXED) as capture:
        assert on_another_thread(lambda: launch(LEGACY)) == IMPLICIT
    assert capture.status == INVALIDATED


@pytest.mark.parametrize(
    ("steps", "status"),
    [
        ("fork, work, join", OK),
        ("fork, work", UNJOINED),
        ("fork, work, join, work", UNJOINED),
        ("fork, work, join through another", OK),
    ],
)
def test_every_fork_must_join(stream, steps, status):
    fork, other = new_stream(), new_stream()
    actions = {
        "fork": lambda: wait(fork, stream),
        "work": lambda: launch(fork),
        "join": lambda: wait(stream, fork),
        "join through another": lambda: wait(other, fork) or wait(stream, other),
    }
    with counting() as counts, capturing(stream) as capture:
        for step in steps.split(", "):
            assert actions[step]() == OK
    assert (capture.status, counts.launches) == (status, 0)
    assert cuda.cudaStreamSynchronize(fork) == OK


def test_two_captures_cannot_merge(stream):
    other = new_stream()
    with capturing(stream) as first, capturing(other) as second:
        assert wait(stream, other) == MERGE
    assert first.status == second.status == INVALIDATED


def test_a_capture_begins_once_and_ends_where_it_began(stream):
    def end(stream):
        return cuda.cudaStreamEndCapture(stream, byref(c_void_p()))

    assert end(stream) == ILLEGAL_STATE
    with capturing(stream):
        assert cuda.cudaStreamBeginCapture(stream, RELAXED) == ILLEGAL_STATE
    with capturing(stream):
        assert wait(fork := new_stream(), stream) == OK
        assert end(fork) == UNMATCHED
    for mode in (GLOBAL, THREAD_LOCAL):
        with capturing(stream, mode):
            assert on_another_thread(lambda: end(stream)) == WRONG_THREAD
    assert cuda.cudaStreamBeginCapture(stream, RELAXED) == OK
    assert on_another_thread(lambda: end(stream)) == OK


def test_a_captured_event_is_useless_until_it_is_recorded_again(stream):
    with capturing(stream):
        start, end = recorded(stream), recorded(stream)
    assert cuda.cudaEventElapsedTime(byref(c_float()), start, end) == CAPTURED_EVENT
    assert cuda.cudaStreamWaitEvent(stream, end, 0) == INVALID_VALUE
    assert cuda.cudaEventRecord(start, stream) == cuda.cudaEventRecord(end, stream) == OK
    assert cuda.cudaEventElapsedTime(byref(c_float()), start, end) == OK


def test_work_that_escapes_a_capture_runs_and_is_reported(stream):
    with capturing(stream) as capture:
        assert launch(new_stream()) == OK
    assert capture.status == OK
    assert [text.split(":")[0] for text in capture.violations] == ["work escapes a capture"]


def test_a_stream_of_another_device_takes_copies_and_waits_but_no_kernels(stream):
    with current_device(1), counting() as counts:
        assert launch(stream) == INVALID_HANDLE
        event = recorded(LEGACY)
        assert cuda.cudaEventRecord(event, stream) == INVALID_HANDLE
        assert cuda.cudaStreamWaitEvent(stream, event, 0) == OK
        assert copy(on_device(), pinned(), stream) == OK
    assert len(counts.violations) == 2
    assert cuda.cudaSetDevice(2) == INVALID_DEVICE


@pytest.mark.parametrize(
    ("shape", "status"),
    [
        ({"grid": (2**31 - 1, 65535, 65535), "block": (4, 4, 64), "shared_bytes": 48 << 10}, OK),
        ({"grid": (0, 1, 1)}, INVALID_CONFIGURATION),
        ({"grid": (2**31, 1, 1)}, INVALID_CONFIGURATION),
        ({"grid": (1, 65536, 1)}, INVALID_CONFIGURATION),
        ({"grid": (1, 1, 65536)}, INVALID_CONFIGURATION),
        ({"block": (1, 0, 1)}, INVALID_CONFIGURATION),
        ({"block": (32, 33, 1)}, INVALID_CONFIGURATION),
        ({"block": (1, 1, 65)}, INVALID_CONFIGURATION),
        ({"shared_bytes": (48 << 10) + 1}, INVALID_VALUE),
    ],
)
def test_a_launch_must_fit_the_card(stream, shape, status):
    cuda.cudaGetLastError()
    with counting() as counts:
        assert launch(stream, **shape) == status
    assert (counts.launches, len(counts.violations)) == ((1, 0) if status == OK else (0, 1))
    assert [cuda.cudaGetLastError(), cuda.cudaGetLastError()] == [status, OK]


def test_a_kernel_may_ask_for_more_shared_memory(stream):
    max_dynamic_shared_memory = 8
    assert cuda.cudaFuncSetAttribute(c_void_p(2), max_dynamic_shared_memory, 64 << 10) == OK
    assert launch(stream, shared_bytes=64 << 10, kernel=2) == OK


@pytest.mark.parametrize("freed", ["source", "target"])
def test_a_replay_notices_that_a_copys_memory_was_freed(stream, freed):
    device, host = on_device(), pinned()
    with capturing(stream) as capture:
        copy(host, device, stream)
    graph = instantiated(capture)
    with counting() as counts:
        cuda.cudaGraphLaunch(graph, stream)
        assert (cuda.cudaFree(device) if freed == "source" else cuda.cudaFreeHost(host)) == OK
        cuda.cudaGraphLaunch(graph, stream)
    assert counts.violations == [f"a copy uses a freed {freed}"]


def test_memory_is_freed_only_once():
    memory = on_device()
    assert [cuda.cudaFree(memory), cuda.cudaFree(memory)] == [OK, INVALID_VALUE]


def test_a_download_writes_zeros_when_it_is_replayed(stream):
    device, host = on_device(), pinned()
    ctypes.memset(host, 1, 64)
    with capturing(stream) as capture:
        copy(host, device, stream)
    assert ctypes.string_at(host, 64) == b"\1" * 64
    cuda.cudaGraphLaunch(instantiated(capture), stream)
    assert ctypes.string_at(host, 64) == bytes(64)


def test_each_device_has_its_own_memory():
    def free_bytes():
        free, total = c_size_t(), c_size_t()
        assert cuda.cudaMemGetInfo(byref(free), byref(total)) == OK
        assert total.value == 100 * MIB
        return free.value

    size = free_bytes()
    with counting() as counts:
        everything = on_device(size)
        assert free_bytes() == 0
        assert cuda.cudaMalloc(byref(c_void_p()), c_size_t(1)) == NO_MEMORY
        with current_device(1):
            on_device(60 * MIB)
            assert cuda.cudaFree(everything) == OK
        assert free_bytes() == size
    assert counts.device_bytes == [0, 60 * MIB]
    assert counts.peak_device_bytes[0] == 100 * MIB
    assert (counts.allocations, counts.frees, counts.violations) == (2, 1, [])


def test_what_is_not_mocked_says_so_on_stderr(stream, capfd):
    assert cuda.cudaMallocAsync(byref(c_void_p()), c_size_t(64), stream) == NOT_SUPPORTED
    log = capfd.readouterr().err
    assert log.startswith(VIOLATION_PREFIX)
    assert violations_in(log) == ["cudaMallocAsync is not mocked"]
