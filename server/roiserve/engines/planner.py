"""The one place that chooses a model's plan: its precision, its engine and its fast paths."""

from collections.abc import Callable

import torch

from roiserve.core.errors import ModelError
from roiserve.engines.autotune.cpu import autotune_on_cpu
from roiserve.engines.memory_estimate import default_batch_size
from roiserve.engines.plan import Plan, PlanOptions
from roiserve.models.families import FAMILIES
from roiserve.optimize import cpu_supports_precision
from roiserve.optimize.calibration import quantisable_convolutions
from roiserve.optimize.int8 import has_int8
from roiserve.optimize.onednn import has_onednn
from roiserve.store.folder import CALIBRATION_FILE, Model, ModelFolder


def choose_plan(
    folder: ModelFolder, load: Callable[[], Model], device: torch.device, options: PlanOptions
) -> Plan:
    """The fastest plan that the options allow. On CUDA, it still has to be autotuned.

    `load` gives the folder's model, and is called only if its calibration is in question.
    """
    spec = folder.spec

    def choose_batch_size(precision: str) -> int:
        return options.batch_size or default_batch_size(spec, device, precision)

    has_only_a_graph = folder.graph.exists() and not folder.weights.exists()
    if options.engine == "onnxruntime" or (options.engine == "auto" and has_only_a_graph):
        if options.precision not in ("auto", "fp32"):
            raise ModelError(f"the onnxruntime engine runs in fp32 only, not {options.precision}")
        return Plan("onnxruntime", "fp32", choose_batch_size("fp32"))

    def make_plan(precision: str) -> Plan:
        batch_size = choose_batch_size(precision)
        if device.type == "cuda":
            return Plan(
                "torch",
                precision,
                batch_size,
                graphs=options.graphs is not False and not spec.native_size,
                tuned_kernels=True,
                fusion=options.fusion is not False and not spec.native_size,
                jpeg=options.jpeg,
            )
        may_use_onnx = options.engine == "auto" and precision == "fp32"
        engine = "onnxruntime" if may_use_onnx and _is_faster_in_onnx_runtime(folder) else "torch"
        return Plan(engine, precision, batch_size)

    if options.precision != "auto":
        _require_precision(options.precision, folder, load, device)
        return make_plan(options.precision)
    if device.type == "cuda":
        needs_fp32 = spec.native_size or (spec.tuning and not spec.tuning.allows_fp16)
        return make_plan("fp32" if needs_fp32 else "fp16")
    plans = list(map(make_plan, _cpu_precisions(folder, load)))
    return plans[0] if len(plans) == 1 else autotune_on_cpu(folder, plans)


def _cpu_precisions(folder: ModelFolder, load: Callable[[], Model]) -> list[str]:
    """The precisions that the folder allows, and that may be the fastest here."""
    allowed = load().precisions if (folder.path / CALIBRATION_FILE).exists() else ()
    usable = list(filter(cpu_supports_precision, allowed))
    # Many CPUs are slower in bf16 than in float32, but all that we know are faster in int8.
    return usable if "int8" in usable else ["fp32", *usable]


def _require_precision(
    precision: str, folder: ModelFolder, load: Callable[[], Model], device: torch.device
) -> None:
    family = folder.spec.family
    if folder.spec.native_size and precision != "fp32":
        raise ModelError(f"a {family} model runs in fp32 only, not {precision}")
    if precision == "fp16" and device.type != "cuda":
        raise ModelError("fp16 needs a CUDA device: on a CPU, use fp32, bf16 or int8")
    if precision != "int8":
        return
    if not quantisable_convolutions(load().detector):
        raise ModelError(f"a {family} model has no int8 form")
    if device.type != "cpu" or not has_int8():
        raise ModelError("int8 runs only on an x86 CPU: pass --device cpu, or another --precision")
    if not load().calibration:
        raise ModelError(
            f"int8 needs a calibration, and {folder.name} has none that is valid. "
            f"`roiserve import MODEL --calibrate PHOTOS --out NEW` makes a copy with one."
        )


def _is_faster_in_onnx_runtime(folder: ModelFolder) -> bool:
    """Whether ONNX Runtime beats PyTorch for this model, in float32 on a CPU."""
    family = FAMILIES[folder.spec.family]
    if family.is_overhead_bound(folder.spec):
        return True
    gains_from_winograd = family.prefers_winograd(folder.spec) and has_onednn()
    return folder.graph.exists() and not gains_from_winograd
