"""The stretches of a long sweep, shared among the workers. They are cut as a local run cuts them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from dcgl.engine.execution import Outcome
from dcgl.parallel import spread, worker_count

R = TypeVar("R")
Stretches = Callable[[], Iterator[tuple[slice, Iterator[Outcome]]]]

LEAST_WORK = 2**25
"""Fewer draws of nodes than this take less time than sending the module to a worker."""


def reduced(reduce: Callable[[Iterator[Outcome]], R], stretches: Stretches, work: int) -> Iterator[tuple[slice, R]]:
    """What `reduce` makes of each stretch, in any order. `stretches` is a `partial` of `Runner.outcomes`."""
    shares = sum(1 for _ in islice(stretches(), worker_count())) if worker_count() > 1 and work >= LEAST_WORK else 1
    if shares == 1:
        return ((where, reduce(outcomes)) for where, outcomes in stretches())
    return chain.from_iterable(spread(partial(_share, reduce, stretches, shares), range(shares)))


def _share(
    reduce: Callable[[Iterator[Outcome]], R], stretches: Stretches, shares: int, own: int
) -> list[tuple[slice, R]]:
    return [(where, reduce(outcomes)) for where, outcomes in islice(stretches(), own, None, shares)]
