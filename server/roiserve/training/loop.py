"""The training loop. A step depends on the seed and its own number alone, so resuming is exact."""

import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import compress
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from roiserve.core.instances import Instances
from roiserve.models.detector import Detections
from roiserve.models.two_stage.detector import TwoStageDetector
from roiserve.spec import TrainedSpec
from roiserve.training.augmentation import AugmentedView
from roiserve.training.checkpoint import Checkpoint
from roiserve.training.features import Features
from roiserve.training.losses import Example, image_loss
from roiserve.training.mask_targets import mask_target
from roiserve.training.optimiser import Optimiser
from roiserve.training.recipe import output_layers
from roiserve.training.voc_eval import average_precisions
from roiserve_common.progress import track_progress

_log = logging.getLogger(__name__)

_IMAGES_PER_STEP = 8
_PEAK_LEARNING_RATE = 3e-3
_WARM_UP_SHARE = 0.03
_CHANNEL_DROPOUT = 0.1
_SECONDS_BETWEEN_CHECKPOINTS = 60
_MAX_VALIDATIONS = 12
_LossAndGradients = tuple[float, tuple[Tensor, ...]]


class Trainer:
    def __init__(
        self,
        detector: TwoStageDetector,
        spec: TrainedSpec,
        checkpoint: Checkpoint,
        inherited: Collection[str] = (),
    ) -> None:
        """Trains the weights that need a gradient. Picks up from a saved checkpoint.

        `inherited` names the weights that come from a trained model, which take smaller steps.
        """
        self._detector = detector
        self._labels = spec.labels
        self._learns_masks = spec.mask_head is not None
        self._checkpoint = checkpoint
        self._weights = {name: w for name, w in detector.named_parameters() if w.requires_grad}
        self._device = next(detector.parameters()).device
        self._optimiser = Optimiser(self._weights, output_layers(detector), inherited)
        self._state = {name: weight.detach() for name, weight in self._weights.items()}
        self._state |= self._optimiser.state
        self._steps_done = checkpoint.restore(self._state)

    def train(
        self,
        features: Features,
        views: Sequence[Sequence[AugmentedView]],
        validation: Sequence[AugmentedView],
        epochs: int,
        seed: int,
        workers: Executor,
    ) -> None:
        """`views` has a row for each image or tile. Each epoch shows a row's next view."""
        compute_gradients = partial(self._loss_and_gradients, features)
        steps_per_epoch = math.ceil(len(views) / _IMAGES_PER_STEP)
        if self._steps_done:
            _log.info("Resuming after step %d of %d", self._steps_done, epochs * steps_per_epoch)
        saved_at = time.monotonic()
        for epoch in range(self._steps_done // steps_per_epoch, epochs):
            random = np.random.default_rng([seed, epoch])
            epoch_views = [
                views[i][(i + epoch) % len(views[i])] for i in random.permutation(len(views))
            ]
            seeds = random.integers(1 << 62, size=len(epoch_views)).tolist()
            starts = range(
                self._steps_done % steps_per_epoch * _IMAGES_PER_STEP,
                len(epoch_views),
                _IMAGES_PER_STEP,
            )
            losses = []
            for start in track_progress(starts, len(starts), f"Epoch {epoch + 1} of {epochs}"):
                batch = slice(start, start + _IMAGES_PER_STEP)
                rate = _learning_rate((self._steps_done + 0.5) / (epochs * steps_per_epoch))
                results = workers.map(compute_gradients, epoch_views[batch], seeds[batch])
                losses.append(self._step(results, rate, workers) / len(epoch_views[batch]))
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                if is_due or start == starts[-1]:
                    self._checkpoint.save(self._state, self._steps_done)
                    saved_at = time.monotonic()
            report = f"Epoch {epoch + 1} of {epochs}: loss {mean(losses):.2f}"
            if validation and (epochs - 1 - epoch) % math.ceil(epochs / _MAX_VALIDATIONS) == 0:
                report += self._validate(features, validation, workers)
            _log.info(report)

    def _step(self, results: Iterator[_LossAndGradients], rate: float, workers: Executor) -> float:
        loss, grads = next(results)
        for other_loss, other_grads in results:  # in order, whichever worker finished first
            loss += other_loss
            torch._foreach_add_(grads, other_grads)
        self._steps_done += 1
        self._optimiser.step(grads, self._steps_done, rate, workers)
        return loss

    def _loss_and_gradients(
        self, features: Features, view: AugmentedView, seed: int
    ) -> _LossAndGradients:
        random, levels = torch.Generator().manual_seed(seed), []
        for level in features.load(view):
            kept = torch.rand(level.shape[1], 1, 1, generator=random) >= _CHANNEL_DROPOUT
            levels.append(level * (kept / (1 - _CHANNEL_DROPOUT)).to(self._device))
        loss = image_loss(self._detector, self._example(view, levels), random)
        weights = list(self._weights.values())
        # The mask head is unused on an image with no masks.
        return loss.item(), torch.autograd.grad(loss, weights, materialize_grads=True)

    def _example(self, view: AugmentedView, levels: list[Tensor]) -> Example:
        cropped, boxes = view.cropped, view.boxes()
        crowd = torch.from_numpy(cropped.crowd)
        classes = [self._labels.index(name) for name in compress(cropped.labels, ~cropped.crowd)]
        truth = (
            _size_tensor(view),
            boxes[~crowd],
            torch.tensor(classes, dtype=torch.long),
            boxes[crowd],
        )
        size, objects, class_ids, crowds = (tensor.to(self._device) for tensor in truth)
        segmentations = (
            compress(cropped.segmentations, ~cropped.crowd) if self._learns_masks else ()
        )
        masks = {
            index: partial(mask_target, view, segmentation)
            for index, segmentation in enumerate(segmentations)
            if segmentation
        }
        return Example(levels, size, objects, class_ids, crowds, masks)

    def _validate(
        self, features: Features, views: Sequence[AugmentedView], workers: Executor
    ) -> str:
        @torch.no_grad()
        def detect(view: AugmentedView) -> Instances:
            maps = self._detector.backbone.neck(features.load(view))
            regions = self._detector.score_regions(maps, _size_tensor(view).to(self._device))
            detections = self._detector.suppress(regions)
            return Detections.unpacked(detections.packed().cpu()).instances([view], self._labels)[0]

        by_class = average_precisions([view.cropped for view in views], workers.map(detect, views))
        if not by_class:
            return ""
        kind, plural = "tile" if views[0].crop else "photo", "s" if len(views) > 1 else ""
        return f", mAP {mean(by_class.values()):.1f} on {len(views)} held-out {kind}{plural}"


def _size_tensor(view: AugmentedView) -> Tensor:
    return torch.tensor([view.resized], dtype=torch.float32)


def _learning_rate(progress: float) -> float:
    """A linear warm-up, and then a linear decay to zero."""
    return _PEAK_LEARNING_RATE * min(progress / _WARM_UP_SHARE, 1 - progress)
