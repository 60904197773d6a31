"""The fully connected layers of a box head."""

from torch import Tensor, nn

_EPSILON = 1e-6


class HiddenLinear(nn.Linear):
    """A hidden layer on inputs [regions, channels], which `optimize` may run as a convolution."""


def l2_normalise(features: Tensor) -> Tensor:
    """Scales features [..., C] to a length of one, for a cosine classifier."""
    lengths = features.float().norm(dim=-1, keepdim=True)
    unit: Tensor = features / (lengths + _EPSILON)
    return unit.to(features.dtype)
