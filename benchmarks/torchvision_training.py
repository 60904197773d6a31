"""A resumable training loop for torchvision's detectors, by their own losses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Example = tuple[Tensor, dict[str, Tensor]]
"""Pixels [3, H, W] from 0 to 1, and torchvision's targets."""
_Item = TypeVar("_Item")
_LEARNING_RATE, _WARM_UP_STEPS = 3e-4, 50


def train(
    model: nn.Module,
    items: Sequence[_Item],
    make_example: Callable[[_Item], Example],
    epochs: int,
    checkpoint: Path,
) -> None:
    """Takes one example at a step. `checkpoint` has the weights under "model" after each epoch."""
    model.train()
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(learning, _LEARNING_RATE, fused=True)
    share_of_rate = partial(_share_of_rate, epochs * len(items))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, share_of_rate)
    parts: dict[str, Any] = {"model": model, "optimiser": optimiser, "schedule": schedule}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for epoch in range(schedule.last_epoch // len(items), epochs):
        torch.manual_seed(epoch)
        total = 0.0
        for index in torch.randperm(len(items)).tolist():
            pixels, targets = make_example(items[index])
            loss = torch.stack(list(model([pixels], [targets]).values())).sum()
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learning, 5)
            optimiser.step()
            schedule.step()
            total += loss.item()
        unfinished = checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(checkpoint)
        print(f"Epoch {epoch + 1}: loss {total / len(items):.3f}", flush=True)


def _share_of_rate(steps: int, step: int) -> float:
    return min(1, (step + 1) / _WARM_UP_STEPS) * (1 + math.cos(math.pi * step / steps)) / 2
