"""A convolution that knows what follows it, so that the two can run as one kernel."""

from enum import Enum, auto

from torch import Tensor, nn


class Int8(Enum):
    """How much of a convolution is rounded, when its model runs in int8."""

    NOTHING = auto()
    INPUT = auto()
    BOTH = auto()
    """The output too, which only convolutions that round their input may then read."""


class Conv(nn.Conv2d):
    """A square, padded convolution; then a residual sum, if given one; then ReLU, if asked."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        *,
        relu: bool = False,
        int8: Int8 = Int8.NOTHING,
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2)
        self.relu, self.int8 = relu, int8

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """The caller gives up `residual`: the result may be written over it."""
        output = super().forward(input)
        if residual is not None:
            output += residual
        return output.relu_() if self.relu else output
