"""Layers on tokens [..., C], which are a map's cells with their channels last."""

from torch import Tensor, nn
from torch.nn import functional


class TokenLinear(nn.Linear):
    """A linear layer that knows what follows it: GELU, a residual sum, or neither."""

    def __init__(self, inputs: int, outputs: int, *, gelu: bool = False) -> None:
        super().__init__(inputs, outputs)
        self.gelu = gelu

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """The result may overwrite `residual`."""
        output = super().forward(input)
        if self.gelu:
            return functional.gelu(output)
        return output if residual is None else output + residual


class Mlp(nn.Module):
    """Two linear layers with GELU between them, and then a residual sum."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.expand = TokenLinear(width, hidden_width, gelu=True)
        self.contract = TokenLinear(hidden_width, width)

    def forward(self, tokens: Tensor, residual: Tensor) -> Tensor:
        output: Tensor = self.contract(self.expand(tokens), residual)
        return output


def layer_norm(width: int, epsilon: float, is_present: bool = True) -> nn.Module:
    return nn.LayerNorm(width, epsilon) if is_present else nn.Identity()


def as_tokens(maps: Tensor) -> Tensor:
    """Views [N, C, H, W] as [N, H, W, C], which is how a channels-last map lies in memory."""
    return maps.permute(0, 2, 3, 1)


def as_map(tokens: Tensor) -> Tensor:
    """Undoes `as_tokens`."""
    return tokens.permute(0, 3, 1, 2)
