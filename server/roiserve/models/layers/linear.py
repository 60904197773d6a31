"""The fully connected layer of a box head."""

from torch import nn


class HiddenLinear(nn.Linear):
    """A hidden layer on inputs [regions, channels], which `optimize` may run as a convolution."""
