"""A set of nodes in a few words."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from dcgl.diagnostics import in_natural_order, listed
from dcgl.model.graph import Graph
from dcgl.model.printer import show_name

MAX_SPELT_OUT = 8
"""So many names fit a line beside a verdict."""
LEAST_ABRIDGED = 3
"""Fewer names are no longer than their group or their range."""


def abridged(names: Iterable[str], graph: Graph) -> str:
    """The names, or if they are many, the groups that they hold whole and then the others, as ranges where possible."""
    left = list(names)
    if len(left) <= MAX_SPELT_OUT:
        return listed(map(show_name, left))
    words = []
    for group, members in sorted(graph.groups.items(), key=lambda item: -len(item[1])):
        if len(members) >= LEAST_ABRIDGED and members.issubset(left):
            words.append(f"{show_name(group)} ({len(members):,} nodes)")
            left = [name for name in left if name not in members]
    return listed([*words, *as_ranges(left)], MAX_SPELT_OUT)


def as_ranges(names: Iterable[str]) -> Iterator[str]:
    """The names in natural order, with those that count up written as in a model: x1..x25."""

    def stem_and_offset(entry: tuple[int, str]) -> tuple[str, int]:
        place, name = entry
        numbered = re.fullmatch(r"(\w*?)([0-9]{1,9})", name)
        return (numbered[1], int(numbered[2]) - place) if numbered else (name, place)

    for _, entries in groupby(enumerate(in_natural_order(map(show_name, names))), stem_and_offset):
        run = [name for _, name in entries]
        yield from [f"{run[0]}..{run[-1]}"] if len(run) >= LEAST_ABRIDGED else run
