"""Good and bad images, stalls, reloads, pauses, kills and a restart, with every answer checked.

python -m benchmarks.soak IMAGES
"""

import asyncio
import json
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from random import Random

import grpc
import typer

from benchmarks.costly_loads import LOADS_FOR_ANY_MODEL
from benchmarks.server import Server
from roiserve.comparison.outcomes import MISMATCHES, MatchStatus, compare_predictions
from roiserve.comparison.predictions import Predictions
from roiserve.comparison.summary import EXACT, MAX_SHARE_OF_NEAR_TIES
from roiserve.store.folder import CALIBRATION_FILE, SPEC_FILE, open_folder
from roiserve_client import AsyncClient, Error, Result
from roiserve_common.image_files import find_images
from testing import http_client
from testing.relay import Link, relay

_MIN_SCORE = 0.01
_ANSWER_SECONDS = 240  # a call that takes longer has been lost
_LARGE = bytes(8 << 20)


class Soak:
    def __init__(self, versions: list[Path], live: Path, images: list[bytes]) -> None:
        self._versions, self._live, self._good = versions, live, images
        self._bad = [b"", b"not an image", *(image[: len(image) // 2] for image in images[:2])]
        self._thresholds = [open_folder(str(version)).spec.thresholds for version in versions]
        self._alone: dict[tuple[str, bytes], Result] = {}
        self._version_of: dict[str, int] = {}
        self._random = Random(0)
        self.counts, self.failures, self.memory = Counter[str](), list[str](), list[int]()
        live.symlink_to(versions[0])
        self._directory = live.with_name("models")
        self._directory.mkdir()
        self.server = self._start(0, 0)

    def _start(self, port: int, http_port: int) -> Server:
        flags = ("--precision=fp32", "--max-connection-age=20", f"--model-dir={self._directory}")
        return Server(self._live, *flags, port=port, http_port=http_port)

    async def run(self, seconds: float, callers: int) -> None:
        async with AsyncClient(self.server.address, retry_for=_ANSWER_SECONDS) as self._client:
            await self._record_lone_answers()
            self._ends = time.monotonic() + seconds
            calls = (self._call() for _ in range(callers))
            await asyncio.gather(self._disturb(seconds), self._send_costly_loads(), *calls)
        ties, compared = self.counts["near ties"], self.counts["boxes compared"]
        self._require(ties <= MAX_SHARE_OF_NEAR_TIES * compared, "there are too many near ties")
        await asyncio.sleep(1)
        for name in (
            "roiserve_requests_in_flight",
            "roiserve_admitted_bytes",
            "roiserve_upload_bytes",
        ):
            self._require(self.server.metric(name) == 0, f"{name} is not zero at the end")
        self._require(self.server.stop() == 0, "the last exit status is not 0")

    async def _record_lone_answers(self) -> None:
        for index, version in enumerate(self._versions):
            if index:
                await self._reload(version, "loaded")
            for image in self._good:
                result = await self._client.detect(image, min_score=_MIN_SCORE)
                self._alone[result.model_digest, image] = result
                self._version_of[result.model_digest] = index

    async def _reload(self, target: Path, outcome: str) -> None:
        def count() -> float:
            return self.server.metric("roiserve_reloads_total", outcome=outcome)

        before, link = count(), self._live.with_name("next")
        link.symlink_to(target)
        link.replace(self._live)
        self.server.process.send_signal(signal.SIGHUP)
        async with asyncio.timeout(_ANSWER_SECONDS):
            while await asyncio.to_thread(count) == before:
                await asyncio.sleep(0.2)
        self.counts[f"reloads {outcome}"] += 1

    async def _disturb(self, seconds: float) -> None:
        turn = 0
        while (left := self._ends - time.monotonic()) > 0:
            await asyncio.sleep(min(20, seconds / 8))
            if turn % 3 == 2:
                await self._reload(self._live.parent / "broken", "failed")
            await self._reload(self._versions[turn % len(self._versions)], "loaded")
            await self._add_or_remove_a_model()
            await self._pause()
            await self._kill_a_front_end()
            self.memory.append(self.server.megabytes())
            turn += 1
            if left < seconds / 2 and not self.counts["restarts"]:
                self._require(
                    await asyncio.to_thread(self.server.stop) == 0, "SIGTERM gave a fault"
                )
                addresses = (self.server.address, self.server.http_url.rstrip("/"))
                ports = (int(address.rpartition(":")[2]) for address in addresses)
                self.server = await asyncio.to_thread(self._start, *ports)
                self.counts["restarts"] += 1

    async def _send_costly_loads(self) -> None:
        """What becomes of these does not matter here, so long as the other calls are right."""
        for load in cycle(LOADS_FOR_ANY_MODEL):
            if time.monotonic() >= self._ends:
                return
            with suppress(Error, OSError):  # the server may be restarting
                await load(self.server)
                self.counts["costly loads"] += 1
            await asyncio.sleep(2)

    async def _add_or_remove_a_model(self) -> None:
        guest = self._directory / "guest"
        if is_coming := not guest.exists():
            guest.symlink_to(self._versions[0])
        else:
            guest.unlink()
        self.server.process.send_signal(signal.SIGHUP)
        async with asyncio.timeout(_ANSWER_SECONDS):
            while len(await self._client.list_models()) != 1 + is_coming:
                await asyncio.sleep(0.2)
        if is_coming:
            image = self._random.choice(self._good)
            self._check([image], [await self._client.detect(image, "guest", _MIN_SCORE)])
        self.counts["models added" if is_coming else "models removed"] += 1

    async def _kill_a_front_end(self) -> None:
        if count := await asyncio.to_thread(self.server.metric, "roiserve_front_ends"):
            children = self.server.children()
            os.kill(self._random.choice(children), signal.SIGKILL)
            async with asyncio.timeout(_ANSWER_SECONDS):
                while len(set(self.server.children()) - set(children)) != 1 or count != (
                    await asyncio.to_thread(self.server.metric, "roiserve_front_ends")
                ):
                    await asyncio.sleep(0.2)
            self.counts["front ends killed"] += 1

    async def _pause(self) -> None:
        self.server.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1)
        self.server.process.send_signal(signal.SIGCONT)
        self.counts["pauses"] += 1

    async def _call(self) -> None:
        kinds: list[Callable[[], Awaitable[None]]]
        kinds = [self._single, self._http] * 3
        kinds += [self._batch, self._stream, self._cancelled, self._hurried, self._stalled]
        while time.monotonic() < self._ends:
            kind = self._random.choice(kinds)
            try:
                await asyncio.wait_for(kind(), _ANSWER_SECONDS)
            except (Error, TimeoutError) as error:
                self.failures.append(f"{kind.__name__} got no answer: {error!r}")
            self.counts[f"{kind.__name__.strip('_')} calls"] += 1

    def _images(self, most: int) -> list[bytes]:
        pools = (self._bad if self._random.random() < 0.15 else self._good for _ in range(most))
        return list(map(self._random.choice, pools))[: self._random.randint(1, most)]

    async def _single(self, timeout: float | None = None) -> None:
        (image,) = self._images(1)
        await self._check_one(image, self._client.detect(image, None, _MIN_SCORE, timeout), timeout)

    async def _http(self, timeout: float | None = None) -> None:
        (image,) = self._images(1)
        await self._check_one(image, self._post(image, timeout), timeout)

    async def _post(self, image: bytes, timeout: float | None) -> Result:
        """Tries again while the server restarts, as the gRPC client does."""
        while True:
            try:
                url = self.server.http_url
                return await http_client.detect(url, image, min_score=_MIN_SCORE, timeout=timeout)
            except Error as error:
                if error.code is not grpc.StatusCode.UNAVAILABLE:
                    raise
            await asyncio.sleep(0.2)

    async def _check_one(
        self, image: bytes, call: Awaitable[Result], timeout: float | None
    ) -> None:
        try:
            self._check([image], [await call])
        except Error as error:
            if timeout and error.code.name in ("DEADLINE_EXCEEDED", "UNAVAILABLE"):
                self.counts["out of time"] += 1
            else:
                self._check([image], [error])

    async def _hurried(self) -> None:
        kind = self._random.choice([self._single, self._http])
        await kind(timeout=10 ** self._random.uniform(-3, 0.5))

    async def _stalled(self) -> None:
        """An upload that stops half way, and whose caller then leaves."""
        link = Link(stall_after_bytes=len(_LARGE) // 2)
        async with (
            relay(self.server.address, link) as address,
            AsyncClient(address, retry_for=0) as client,
        ):
            with suppress(Error):
                await client.detect(_LARGE, timeout=1)
                self.failures.append("half a message was answered")

    async def _batch(self) -> None:
        images = self._images(6)
        self._check(images, await self._client.detect_batch(images, min_score=_MIN_SCORE))

    async def _stream(self) -> None:
        images = self._images(24)
        answers = self._client.detect_stream(images, min_score=_MIN_SCORE)
        self._check(images, [answer async for answer in answers])

    async def _cancelled(self) -> None:
        kind = self._random.choice([self._single, self._http, self._batch, self._stream])
        call = asyncio.create_task(kind())
        if (await asyncio.wait([call], timeout=10 ** self._random.uniform(-3, 0)))[1]:
            call.cancel()
        else:
            call.result()

    def _check(self, images: list[bytes], outcomes: list[Result | Error]) -> None:
        self._require(len(outcomes) == len(images), f"{len(outcomes)} answers for {len(images)}")
        for image, outcome in zip(images, outcomes, strict=False):
            if image in self._bad:
                refused = getattr(outcome, "code", None) is grpc.StatusCode.INVALID_ARGUMENT
                self._require(refused, f"a bad image got {outcome!r:.200}")
                self.counts["bad images"] += 1
            else:
                is_right = isinstance(outcome, Result) and self._is_as_alone(image, outcome)
                self._require(is_right, f"a good image got {outcome!r:.200}")
                self.counts["good images"] += 1

    def _is_as_alone(self, image: bytes, result: Result) -> bool:
        alone = self._alone[result.model_digest, image]
        limits = self._thresholds[self._version_of[result.model_digest]]
        lone, ours = (
            Predictions(answer.detections, limits.min_score, limits.max_boxes)
            for answer in (alone, result)
        )
        kinds = Counter(outcome.status for outcome in compare_predictions(lone, ours, EXACT))
        self.counts["boxes compared"] += kinds[MatchStatus.MATCHED]
        self.counts["near ties"] += kinds[MatchStatus.NEAR_TIE]
        has_size = (result.width, result.height) == (alone.width, alone.height)
        return has_size and not any(kinds[kind] for kind in MISMATCHES)

    def _require(self, holds: bool, failure: str) -> None:
        if not holds:
            self.failures.append(failure)


def copy_at_smaller_size(model: str, folder: Path, short_side: int) -> Path:
    shutil.copytree(open_folder(model).path, folder)
    spec = json.loads((folder / SPEC_FILE).read_text())
    spec["preprocessing"] |= {"short_side": short_side, "long_side": short_side * 4 // 3}
    (folder / SPEC_FILE).write_text(json.dumps(spec))
    (folder / CALIBRATION_FILE).unlink(missing_ok=True)  # it is void at another size
    return folder


def main(
    images: Path,
    minutes: float = 20,
    first: str = "rfcn-voc",
    second: str = "faster-rcnn-voc",
    short_side: int = 192,
    callers: int = 8,
) -> None:
    """Reloads go back and forth between two models. A small input size makes for more calls.

    The server takes its other settings from the ROISERVE_ variables.
    """
    with tempfile.TemporaryDirectory() as name:
        root, pairs = Path(name), {"first": first, "second": second}.items()
        versions = [copy_at_smaller_size(model, root / key, short_side) for key, model in pairs]
        for weights in shutil.copytree(versions[0], root / "broken").glob("*.safetensors"):
            weights.write_bytes(weights.read_bytes()[:100_000])
        soak = Soak(
            versions, root / "live", [path.read_bytes() for path in find_images(images)[:40]]
        )
        try:
            asyncio.run(soak.run(60 * minutes, callers))
        finally:
            soak.server.process.kill()
    for what, count in sorted(soak.counts.items()):
        print(f"{what:16} {count:,}")
    print(f"MB after each reload: {', '.join(map(str, soak.memory))}")
    print(*soak.failures[:20], f"{len(soak.failures)} faults", sep="\n")
    raise typer.Exit(bool(soak.failures))


if __name__ == "__main__":
    typer.run(main)
