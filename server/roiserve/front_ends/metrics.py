"""One set of metrics for the whole server: each series is the sum over its processes."""

import pickle
from collections.abc import Collection, Iterable, Mapping

from prometheus_client import Metric
from prometheus_client.samples import Sample

_OF_THE_FIRST_PROCESS = ("process_start_time_seconds", "process_max_fds")
_QUEUE_DEPTH = "roiserve_queue_depth"


def unpacked(families: bytes) -> list[Metric]:
    metrics: list[Metric] = pickle.loads(families) if families else []
    return metrics


def summed(families: Iterable[Metric]) -> list[Metric]:
    totals: dict[str, Metric] = {}
    samples: dict[str, dict[object, Sample]] = {}
    for family in families:
        if family.name not in totals:
            totals[family.name] = Metric(family.name, family.documentation, family.type)
            samples[family.name] = {}
        elif family.name in _OF_THE_FIRST_PROCESS:
            continue
        own = samples[family.name]
        for sample in family.samples:
            key = (sample.name, *sample.labels.items())
            own[key] = (
                sample._replace(value=sample.value + own[key].value) if key in own else sample
            )
    for name, total in totals.items():
        total.samples = list(samples[name].values())
    return list(totals.values())


def lasting(families: Iterable[Metric]) -> list[Metric]:
    """What is kept of a front end that has died, so that no counter goes down."""
    return [family for family in families if family.type in ("counter", "histogram")]


def forget_other_models(families: Iterable[Metric], known: Collection[str]) -> None:
    for family in families:
        labelled = ((sample, sample.labels.get("model")) for sample in family.samples)
        family.samples = [sample for sample, model in labelled if not model or model in known]


def take_running_off_queues(families: Iterable[Metric], in_engine: Mapping[str, int]) -> None:
    """A front end counts every request as waiting, since it cannot tell which are in a batch."""
    for family in families:
        if family.name == _QUEUE_DEPTH:
            family.samples = [
                one._replace(value=max(0, one.value - in_engine.get(one.labels["model"], 0)))
                for one in family.samples
            ]
