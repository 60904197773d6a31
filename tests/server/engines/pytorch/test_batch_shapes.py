"""The shapes of batch that a GPU is prepared for, and when the scheduler prepares them."""

import pytest

from roiserve.core.images import Size
from roiserve.engines.pytorch.batch_shapes import BatchShape, WarmUpSchedule, padded_batch_sizes
from roiserve.optimize.roi_chunks import chunk_sizes
from testing.fake_engine import StandIn
from testing.server_process import wait_until
from testing.server_thread import scene

LARGEST, COMMON, LIKELY, RARE = Size(80, 130), Size(80, 100), Size(80, 90), Size(10, 130)


def prepare_all(schedule, is_idle):
    shapes = []
    while shape := schedule.pop_next(is_idle):
        schedule.prepared.add(shape)
        shapes.append(shape)
    return shapes


def test_batches_are_padded_to_a_few_sizes():
    assert padded_batch_sizes(16) == [1, 2, 3, 4, 6, 8, 12, 16]
    assert padded_batch_sizes(7) == [1, 2, 3, 4, 6, 7]
    assert padded_batch_sizes(1) == [1]


def test_rows_are_split_into_chunks_of_a_few_sizes_with_little_padding():
    for rows in range(1, 700):
        sizes = chunk_sizes(rows, 8, 128)
        assert set(sizes) <= {8, 16, 32, 64, 128}
        assert 0 <= sum(sizes) - rows < 8


def test_the_commonest_shapes_come_first_and_the_likely_ones_when_idle():
    schedule = WarmUpSchedule(8, LARGEST, [COMMON], [COMMON, LIKELY])
    assert prepare_all(schedule, False) == [(8, LARGEST), (8, COMMON), (4, COMMON), (1, COMMON)]
    later = prepare_all(schedule, True)
    assert [size for size, canvas in later if canvas == COMMON] == [6, 3, 2]
    assert [size for size, canvas in later if canvas == LIKELY] == [8, 6, 4, 3, 2, 1]


def test_a_batch_takes_the_next_prepared_size_and_its_own_becomes_urgent():
    schedule = WarmUpSchedule(8, LARGEST, [COMMON], [COMMON])
    prepare_all(schedule, False)
    assert [schedule.choose(2, COMMON) for _ in range(2)] == [(4, COMMON)] * 2
    assert schedule.choose(5, RARE) == (6, RARE)
    assert prepare_all(schedule, False) == [(2, COMMON), (6, RARE)]
    assert schedule.choose(2, COMMON) == (2, COMMON)


def test_callers_cannot_make_it_prepare_without_end():
    schedule = WarmUpSchedule(1, LARGEST, [], [])
    for width in range(1000):
        assert schedule.choose(1, Size(9, width)) == BatchShape(1, Size(9, width))
        prepare_all(schedule, False)
    assert len(schedule.prepared) == 200


@pytest.mark.slow
def test_under_load_only_urgent_shapes_are_prepared_and_a_failure_harms_no_call(caplog):
    with scene(StandIn(batch_size=1)) as s:
        calls = s.queue(101, 102, 103)
        s.model.due_when_idle.append(201)
        s.model.urgent += [202, 113]
        s.model.gate.set()
        assert all(call.result().detections for call in calls)
        wait_until(lambda: len(s.model.batches) == 6)
    assert s.model.batches == [[101], [102], [202], [103], [113], [201]]
    assert "cannot prepare gated for batches of 1 on a canvas of 113 by 100" in caplog.text
