"""The precisions that tuning tries on a device."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torchvision.transforms.functional import center_crop

from roiserve.models.preprocessing.collate import Collator
from roiserve.optimize import cpu_supports_precision
from roiserve.optimize.sensitivity import measure_sensitivity
from roiserve.system.resources import cpu_model
from roiserve.tuning.candidates import Precision
from roiserve.tuning.runner import Runner
from roiserve.tuning.samples import Sample

_SHARES_OF_ERROR_LEFT = (1 / 2, 1 / 4, 1 / 10, 1 / 30)
_PATCHES, _PATCH_SIDE = 4, 160


def precisions_to_try(runner: Runner, samples: Sequence[Sample]) -> Iterator[Precision]:
    """From the fastest to the exact one. The later ones take work, and are found when asked for."""
    if runner.device.type == "cuda":
        yield Precision("fp16")
    if runner.ranges:
        yield Precision("int8")
        errors = measure_sensitivity(
            runner.model.detector, runner.ranges, _patches(runner, samples)
        )
        layer_sets = (most_sensitive(errors, share) for share in _SHARES_OF_ERROR_LEFT)
        yield from (Precision("int8", layers) for layers in dict.fromkeys(layer_sets) if layers)
    has_bf16_hardware = any("bf16" in line for line in cpu_model())  # emulation would be slow
    if runner.device.type == "cpu" and has_bf16_hardware and cpu_supports_precision("bf16"):
        yield Precision("bf16")
    yield Precision("fp32")


def most_sensitive(errors: Mapping[str, float], share_left: float) -> frozenset[str]:
    """The fewest layers without which only this share of the summed error is left."""
    layers, left = set(), sum(errors.values())
    goal = share_left * left
    for name in sorted(errors, key=lambda name: -errors[name]):
        if left <= goal:
            break
        layers.add(name)
        left -= errors[name]
    return frozenset(layers)


def _patches(runner: Runner, samples: Sequence[Sample]) -> torch.Tensor:
    """The centres of a few samples, at the model's scale. Each layer takes a pass over them."""
    collator, patches = Collator(runner.spec.preprocessing), []
    for sample in samples[:_PATCHES]:
        image = sample.decode(runner.spec.preprocessing.sizing)
        patches.append(center_crop(collator([image]).pixels, [_PATCH_SIDE] * 2))
    return torch.cat(patches).contiguous(memory_format=torch.channels_last)
