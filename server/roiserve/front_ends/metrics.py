"""One set of metrics for the whole server: each series is the sum over its processes."""

import pickle
from collections.abc import Collection, Iterable, Mapping

from prometheus_client import Metric
from prometheus_client.samples import Sample

_NOT_SUMMED = ("process_start_time_seconds", "process_max_fds")  # the first process's stand
_QUEUE_DEPTH = "roiserve_queue_depth"


def unpickle(families: bytes) -> list[Metric]:
    metrics: list[Metric] = pickle.loads(families) if families else []
    return metrics


def sum_families(families: Iterable[Metric]) -> list[Metric]:
    totals: dict[str, Metric] = {}
    samples: dict[str, dict[object, Sample]] = {}
    for family in families:
        if family.name not in totals:
            totals[family.name] = Metric(family.name, family.documentation, family.type)
            samples[family.name] = {}
        elif family.name in _NOT_SUMMED:
            continue
        series = samples[family.name]
        for sample in family.samples:
            key = (sample.name, *sample.labels.items())
            series[key] = (
                sample._replace(value=sample.value + series[key].value) if key in series else sample
            )
    for name, total in totals.items():
        total.samples = list(samples[name].values())
    return list(totals.values())


def cumulative(families: Iterable[Metric]) -> list[Metric]:
    """What is kept of a front end that has died, so that no counter goes down."""
    return [family for family in families if family.type in ("counter", "histogram")]


def drop_removed_models(families: Iterable[Metric], known: Collection[str]) -> None:
    for family in families:
        labelled = ((sample, sample.labels.get("model")) for sample in family.samples)
        family.samples = [sample for sample, model in labelled if not model or model in known]


def subtract_running_from_queue_depth(
    families: Iterable[Metric], in_engine: Mapping[str, int]
) -> None:
    """A front end counts every request as waiting, since it cannot tell which are in a batch."""
    for family in families:
        if family.name == _QUEUE_DEPTH:
            family.samples = [
                sample._replace(
                    value=max(0, sample.value - in_engine.get(sample.labels["model"], 0))
                )
                for sample in family.samples
            ]
