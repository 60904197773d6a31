"""The order in which callers are served."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from roiserve.system.round_robin import RoundRobinQueue


@dataclass(eq=False)
class Item:
    caller: int
    number: int


def test_a_newcomer_waits_for_at_most_one_item_of_each_caller_and_nobody_starves():
    random, turns, waiting, passed_by = Random(0), RoundRobinQueue(), [], {}
    for number in range(3000):
        if random.random() < 0.52 or not waiting:
            waiting.append(item := Item(random.choice([0, 0, 0, 1, number + 2]), number))
            turns.add(item)
        else:
            first = next(iter(turns))
            assert turns.pop_next_item() is first
            assert first is next(one for one in waiting if one.caller == first.caller)
            waiting.remove(first)
            passed_by.pop(first.caller, None)
            for caller in {one.caller for one in waiting} - {first.caller}:
                passed_by.setdefault(caller, Counter())[first.caller] += 1
                assert passed_by[caller][first.caller] == 1
        assert len(turns) == len(waiting)
    assert set(turns) == set(waiting)
