"""The backlog of names that are listed ahead of their use."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import pytest

from roiserve_client.cli.name_lists import Backlog
from testing.server_process import PATIENCE, wait_until


@pytest.mark.parametrize("count", [1, 50, 10_001])
def test_every_listed_name_is_given_while_the_listing_stalls(count):
    names, may_go_on = list(map(str, range(count))), threading.Event()

    def listing():
        yield from names
        assert may_go_on.wait(PATIENCE)
        raise OSError("the disk has gone")

    backlog = Backlog(listing())
    wait_until(lambda: backlog.count == count)
    assert list(islice(backlog, count)) == names
    assert not backlog.is_counted
    may_go_on.set()
    with pytest.raises(OSError, match="has gone"):
        next(backlog)
    assert list(backlog) == []


def test_threads_get_each_name_once():
    names = [f"{number:05}" for number in range(20_000)]
    with ThreadPoolExecutor(8) as pool:
        shares = pool.map(list, [Backlog(names)] * 8)
        assert sorted(chain.from_iterable(shares)) == names
