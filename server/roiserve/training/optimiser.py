"""Muon (Jordan et al., 2024) for hidden weights, and AdamW for the rest.

Muon gets more from the few epochs that a CPU allows. `torch.optim.Muon` takes no convolution
kernels, and it works in bfloat16, which most CPUs emulate.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor

from roiserve.core.errors import DataError

_MOMENTUM = 0.9
_BETA_2 = 0.99
_WEIGHT_DECAY = 0.15
_TRUNK_RATE_MULTIPLIER = 0.004  # it is pretrained, so it takes small AdamW steps
_INHERITED_RATE_MULTIPLIER = 0.25


class Optimiser:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        output_layers: Collection[str],
        inherited: Collection[str] = (),
    ) -> None:
        self._inherited = inherited
        self._weights = {name: weight.detach() for name, weight in weights.items()}
        self.state = {f"momentum.{name}": torch.zeros_like(w) for name, w in self._weights.items()}
        for name, weight in self._weights.items():
            is_matrix = name.endswith(".weight") and weight.ndim > 1
            if not is_matrix or name.rpartition(".")[0] in output_layers or _is_trunk(name):
                self.state[f"squares.{name}"] = torch.zeros_like(weight)

    def step(self, grads: Sequence[Tensor], number: int, rate: float, workers: Executor) -> None:
        """`grads` are in the order of the weights, and the first step's `number` is 1."""
        # Gradient clipping: an image with dozens of objects must not drown out other steps.
        norm = float(torch.nn.utils.get_total_norm(grads))
        if not math.isfinite(norm):
            raise DataError(f"training diverged at step {number}. Try another --seed and --out.")
        scale = 1 / max(1.0, norm)

        def update(name: str, grad: Tensor) -> None:
            weight, grad = self._weights[name], grad * scale
            momentum = self.state[f"momentum.{name}"].lerp_(grad, 1 - _MOMENTUM)
            if (exp_avg_sq := self.state.get(f"squares.{name}")) is None:
                direction = _muon_direction(grad.lerp(momentum, _MOMENTUM))
            else:
                exp_avg_sq.lerp_(grad.square(), 1 - _BETA_2)
                denominator = (exp_avg_sq / (1 - _BETA_2**number)).sqrt() + 1e-8
                direction = momentum / (1 - _MOMENTUM**number) / denominator
            scaled_rate = rate * self._rate_multiplier(name)
            if weight.ndim > 1:
                weight.mul_(1 - scaled_rate * _WEIGHT_DECAY)
            weight.sub_(direction, alpha=scaled_rate)

        list(workers.map(update, self._weights, grads))

    def _rate_multiplier(self, name: str) -> float:
        if _is_trunk(name):
            return _TRUNK_RATE_MULTIPLIER
        return _INHERITED_RATE_MULTIPLIER if name in self._inherited else 1.0


def _is_trunk(name: str) -> bool:
    return name.startswith("backbone.trunk.")


def _muon_direction(momentum: Tensor) -> Tensor:
    """The nearest orthogonal matrix, roughly, scaled to the size of Adam's steps."""
    matrix = momentum.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    direction = _newton_schulz(matrix.T).T if tall else _newton_schulz(matrix)
    return direction.reshape(momentum.shape).mul(0.2 * math.sqrt(max(matrix.shape)))


def _newton_schulz(wide: Tensor) -> Tensor:
    """Brings the singular values near 1 by Newton-Schulz steps, taken on the small Gram matrix."""
    wide = wide / wide.norm().clamp(min=1e-12)
    gram = wide @ wide.T
    identity = torch.eye(len(wide), device=wide.device)
    transform = identity
    for _ in range(5):
        factor = 3.4445 * identity + torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        transform, gram = factor @ transform, factor @ gram @ factor
    return transform @ wide
