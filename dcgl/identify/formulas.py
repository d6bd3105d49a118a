"""Formulas over the data's distribution: products and ratios of sums of conditionals, kept simplified."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dcgl.diagnostics import in_natural_order
from dcgl.identify.projection import Nodes
from dcgl.model.printer import show_name


@dataclass(frozen=True, order=True)
class Regime:
    """Which rows of an experiment count: those in which all of `held` are set, and none of `free`."""

    held: tuple[str, ...] = ()
    free: tuple[str, ...] = ()

    def admits(self, row: Nodes) -> bool:
        return row.issuperset(self.held) and row.isdisjoint(self.free)


@dataclass(frozen=True)
class Conditional:
    """P(targets | given). Only inputs come several to a conditional, and they are given nothing."""

    targets: tuple[str, ...]
    given: tuple[str, ...] = ()
    reads: Nodes = frozenset()
    """The variables that `given` is computed from, since it may hold deterministic nodes."""
    regime: Regime = Regime()

    @cached_property
    def free(self) -> Nodes:
        return self.reads.union(self.targets)


@dataclass(frozen=True)
class Sum:
    """A sum or an integral. Its variables hide any of the same name outside it."""

    over: Nodes
    body: "Formula"

    @cached_property
    def free(self) -> Nodes:
        return self.body.free - self.over


Part = Conditional | Sum


@dataclass(frozen=True, eq=False)
class Formula:
    """The product of the parts `above`, over the product of those `below`."""

    above: tuple[Part, ...] = ()
    below: tuple[Part, ...] = ()

    @cached_property
    def free(self) -> Nodes:
        return frozenset().union(*(part.free for part in self.above + self.below))

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return frozenset(self.above), frozenset(self.below), len(self.above), len(self.below)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __mul__(self, other: "Formula") -> "Formula":
        above, below = [*self.above, *other.above], []
        for part in self.below + other.below:
            if part in above:
                above.remove(part)
            else:
                below.append(part)
        return Formula(tuple(above), tuple(below))

    def __truediv__(self, other: "Formula") -> "Formula":
        return self * Formula(other.below, other.above)

    def summed(self, over: Iterable[str]) -> "Formula":
        """The sum over some variables, without the conditionals that add up to 1 and with each sum made narrow."""
        bound, above, below = set(over), list(self.above), list(self.below)
        for part in self.above:
            others = [other for other in above + below if other is not part]
            hides = isinstance(part, Sum) and any(part.over & names for names in (bound, *(o.free for o in others)))
            if isinstance(part, Sum) and part.free & bound and not hides:
                above = [other for other in above if other is not part]
                below = below + list(part.body.below)
                above, bound = above + list(part.body.above), bound | part.over
        above = _without_ones(above, below, bound)

        result = Formula()
        sides = [(part, True) for part in above] + [(part, False) for part in below]
        while sides:
            names = bound & sides[0][0].free
            while (wider := bound & names.union(*(part.free for part, _ in sides if part.free & names))) != names:
                names = wider
            taken = [index for index, (part, _) in enumerate(sides) if not index or part.free & names]
            body = Formula(*(tuple(sides[i][0] for i in taken if sides[i][1] is side) for side in (True, False)))
            result *= Formula((Sum(frozenset(names), body),)) if names else body
            sides = [entry for index, entry in enumerate(sides) if index not in taken]
        return result


def _without_ones(above: list[Part], below: list[Part], bound: set[str]) -> list[Part]:
    """Sum out each variable that only its own conditional mentions."""
    mentions = {name: sum(name in part.free for part in above + below) for name in bound}
    kept: list[Part] = []
    for part in reversed(above):
        if isinstance(part, Conditional):
            part = replace(part, targets=tuple(name for name in part.targets if mentions.get(name) != 1))
            if not part.targets:
                mentions |= {name: mentions[name] - 1 for name in part.reads & bound}
                continue
        kept.insert(0, part)
    return kept if len(kept) == len(above) else _without_ones(kept, below, bound)


def show_formula(formula: Formula, names: Mapping[str, str]) -> str:
    """`names` has the text for each free variable. A bound one gets a prime for each sum that hides it."""
    above = " ".join(_show_part(part, names, len(formula.above + formula.below) > 1) for part in formula.above) or "1"
    below = " ".join(_show_part(part, names, len(formula.below) > 1) for part in formula.below)
    return f"{above} / [{below}]" if below else above


def _show_part(part: Part, names: Mapping[str, str], enclosed: bool) -> str:
    if isinstance(part, Sum):
        inner = dict(names)
        for name in part.over:
            primes = names[name].count("′") + 1 if name in names else 0
            inner[name] = show_name(name) + "′" * primes
        over = in_natural_order(sorted(part.over))
        text = f"Σ_{{{', '.join(inner[name] for name in over)}}} {show_formula(part.body, inner)}"
        return f"[{text}]" if enclosed else text
    sides = map(in_natural_order, (part.targets, part.given))
    targets, given = ([names.get(name, show_name(name)) for name in side] for side in sides)
    experiment = f"_do({', '.join(map(show_name, part.regime.held))})" if part.regime.held else ""
    return f"P{experiment}({', '.join(targets)}{' | ' if given else ''}{', '.join(given)})"
