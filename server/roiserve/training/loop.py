"""The training loop. A step depends on the seed and its own number alone, so resuming is exact."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from roiserve.models.two_stage import TwoStageDetector
from roiserve.progress import with_progress
from roiserve.training.checkpoint import Checkpoint
from roiserve.training.features import FeatureCache, View
from roiserve.training.losses import photo_loss
from roiserve.training.optimiser import Optimiser
from roiserve.training.recipe import OUTPUT_LAYERS

_log = logging.getLogger(__name__)

_PHOTOS_A_STEP = 8
_PEAK_RATE = 3e-3
_WARM_UP_SHARE = 0.03
_CHANNEL_DROPOUT = 0.1
_SECONDS_BETWEEN_CHECKPOINTS = 60


class Trainer:
    def __init__(
        self,
        detector: TwoStageDetector,
        labels: Sequence[str],
        cache: FeatureCache,
        checkpoint: Checkpoint,
    ) -> None:
        """Picks up from the checkpoint, if it has been saved."""
        self._detector = detector
        self._classes = {label: index for index, label in enumerate(labels)}
        self._cache = cache
        self._checkpoint = checkpoint
        trained = detector.trained_weights()
        self._weights = {name: detector.get_parameter(name) for name in trained}
        self._optimiser = Optimiser(self._weights, OUTPUT_LAYERS)
        self._state = trained | self._optimiser.state
        self._steps_done = checkpoint.restore(self._state)

    def train(
        self, views: Sequence[Sequence[View]], epochs: int, seed: int, workers: Executor
    ) -> None:
        """`views` has a row a photo. An epoch shows each photo once, taking its views in turn."""
        steps_an_epoch = math.ceil(len(views) / _PHOTOS_A_STEP)
        saved_at = time.monotonic()
        for epoch in range(self._steps_done // steps_an_epoch, epochs):
            random = np.random.default_rng([seed, epoch])
            shown = [views[i][(i + epoch) % len(views[i])] for i in random.permutation(len(views))]
            seeds = random.integers(1 << 62, size=len(shown)).tolist()
            starts = range(
                self._steps_done % steps_an_epoch * _PHOTOS_A_STEP, len(shown), _PHOTOS_A_STEP
            )
            losses = []
            for start in with_progress(starts, len(starts), f"Epoch {epoch + 1} of {epochs}"):
                batch = slice(start, start + _PHOTOS_A_STEP)
                rate = _rate((self._steps_done + 0.5) / (epochs * steps_an_epoch))
                losses.append(self._step(shown[batch], seeds[batch], rate, workers))
                if (
                    start == starts[-1]
                    or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                ):
                    self._checkpoint.save(self._state, self._steps_done)
                    saved_at = time.monotonic()
            _log.info("Epoch %d of %d: loss %.2f", epoch + 1, epochs, mean(losses))

    def _step(self, views: list[View], seeds: list[int], rate: float, workers: Executor) -> float:
        results = workers.map(self._differentiate, views, seeds)
        loss, grads = next(results)
        for other_loss, other_grads in results:  # in order, whichever worker finished first
            loss += other_loss
            torch._foreach_add_(grads, other_grads)
        self._steps_done += 1
        self._optimiser.step(grads, self._steps_done, rate, workers)
        return loss / len(views)

    def _differentiate(self, view: View, seed: int) -> tuple[float, tuple[Tensor, ...]]:
        random = torch.Generator().manual_seed(seed)
        example = self._cache.load(view)
        for level in example.features:
            kept = torch.rand(level.shape[1], 1, 1, generator=random) >= _CHANNEL_DROPOUT
            level.mul_(kept / (1 - _CHANNEL_DROPOUT))
        classes = torch.tensor(
            [self._classes[name] for name in view.photo.labels], dtype=torch.long
        )
        loss = photo_loss(self._detector, example, classes, random)
        return loss.item(), torch.autograd.grad(loss, list(self._weights.values()))


def _rate(progress: float) -> float:
    """Up in a straight line, and down to zero in another."""
    return _PEAK_RATE * min(progress / _WARM_UP_SHARE, 1 - progress)
