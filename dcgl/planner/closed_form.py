"""Rao-Blackwellisation: a draw that enters linearly, and is used nowhere else, is replaced by its conditional mean."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dcgl.identify.worlds import Apply
from dcgl.model.arithmetic import MIRRORED
from dcgl.model.graph import closure
from dcgl.planner.plan import Closed, Draw, Step

MAX_DEPTH = 100
"""The greatest depth of a term that is rewritten. It keeps within Python's limit on recursion."""
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


@dataclass
class RaoBlackwelliser:
    """Rewrites a plan's steps. `step` reads one by its number, `add` makes one, and `one` is the constant 1."""

    step: Callable[[int], Step]
    add: Callable[[Step], int]
    one: int
    _closed: dict[tuple[int, frozenset[Hashable]], int] = field(default_factory=dict)

    def noises(self, *numbers: int) -> frozenset[Hashable]:
        """The noise that these steps depend on."""
        ancestors = map(self.step, closure(numbers, lambda number: self.step(number).args))
        return frozenset(step.noise for step in ancestors if isinstance(step, Draw))

    def close(self, number: int, taken: frozenset[Hashable], depth: int = 0) -> int:
        """A step with the same expectation, given all the noise that is `taken`."""
        if (number, taken) not in self._closed:
            self._closed[number, taken] = self._rewrite(number, taken, depth + 1) if depth < MAX_DEPTH else number
        return self._closed[number, taken]

    def _rewrite(self, number: int, taken: frozenset[Hashable], depth: int) -> int:
        def given(arg: int, *others: int) -> int:
            return self.close(arg, taken | self.noises(*others), depth)

        match self.step(number):
            case Draw(mechanism, noise) if noise not in taken | self.noises(mechanism):
                return self.add(Closed("mean", (mechanism,)))
            case Apply("add" | "sub" | "neg" as name, args):
                return self.add(Apply(name, tuple(map(given, args))))
            case Apply("not", (operand,)):
                return self.add(Apply("sub", (self.one, given(operand))))
            case Apply("and", (left, right)) if (closed := self._between(left, right, taken)) is not None:
                return closed
            case Apply("mul" | "and", (left, right)):
                left = given(left, right)
                return self.add(Apply("mul", (left, given(right, left))))
            case Apply("div", (top, bottom)):
                return self.add(Apply("div", (given(top, bottom), bottom)))
            case Apply("if", (condition, then, otherwise)):
                return self.add(Apply("if", (condition, given(then, condition), given(otherwise, condition))))
        return self.add(chance) if (chance := self._comparison(number, taken)) else number

    def _comparison(self, number: int, taken: frozenset[Hashable]) -> Closed | None:
        """The chance of a comparison of one free draw with a value."""
        match self.step(number):
            case Apply(name, (left, right)) if name in MIRRORED:
                for kind, subject, value in [(name, left, right), (MIRRORED[name], right, left)]:
                    draw = self.step(subject)
                    if isinstance(draw, Draw) and draw.noise not in taken | self.noises(draw.mechanism, value):
                        return Closed(kind, (draw.mechanism, value))
        return None

    def _between(self, left: int, right: int, taken: frozenset[Hashable]) -> int | None:
        """The chance that one draw lies between two values: the smaller of their chances, less the other's failing."""
        first, second = self._comparison(left, taken), self._comparison(right, taken)
        if not (first and second and {first.kind[0], second.kind[0]} == {"l", "g"}):
            return None
        noises = [self.noises(step) - self.noises(*chance.args) for step, chance in ((left, first), (right, second))]
        if first.args[0] != second.args[0] or noises[0] != noises[1]:
            return None
        holds = tuple(map(self.add, (first, second)))
        fails = tuple(self.add(Closed(OPPOSITE[chance.kind], chance.args)) for chance in (first, second))
        least, failing = (self.add(Apply("min", pair)) for pair in (holds, fails))
        return self.add(Apply("sub", (least, self.add(Apply("min", (least, failing))))))
