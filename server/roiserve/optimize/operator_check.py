"""Tries a private PyTorch operator before it is used, since any release may change or drop it."""

import logging
from collections.abc import Callable
from functools import cache, wraps

import torch
from torch import Tensor

_log = logging.getLogger(__name__)


def operator_check(feature: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Decorates a check of `feature`, so that it runs once, and an exception counts as False.

    The check returns False where the hardware lacks the feature. It raises where PyTorch's operator
    fails or gives a wrong answer, and that is logged.
    """

    def decorate(check: Callable[[], bool]) -> Callable[[], bool]:
        @cache
        @wraps(check)
        def passes() -> bool:
            try:
                with torch.random.fork_rng(devices=[]), torch.no_grad():
                    torch.default_generator.manual_seed(0)
                    return check()
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                _log.warning(
                    "warning: not using %s, which failed a check in torch %s. %s",
                    *(feature, torch.__version__, cause),
                )
                return False

        return passes

    return decorate


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raises if the two differ. `torch.testing` would import SymPy, which takes 50 MB."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"it gave {actual.dtype} {list(actual.shape)}")
    if not torch.allclose(actual, expected, rtol=0, atol=tolerance):
        raise ValueError(f"its answer is off by {(actual - expected).abs().max():.3g}")
