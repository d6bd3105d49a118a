"""The last expectation in closed form: a draw that enters linearly, and is used nowhere else, becomes its mean."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dcgl.identify.worlds import Apply
from dcgl.model.arithmetic import MIRRORED
from dcgl.model.graph import closure
from dcgl.planner.plan import Closed, Draw, Step

MAX_DEPTH = 100


@dataclass
class Closer:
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
            case Apply("mul" | "and", (left, right)):
                left = given(left, right)
                return self.add(Apply("mul", (left, given(right, left))))
            case Apply("div", (top, bottom)):
                return self.add(Apply("div", (given(top, bottom), bottom)))
            case Apply("if", (condition, then, otherwise)):
                return self.add(Apply("if", (condition, given(then, condition), given(otherwise, condition))))
            case Apply(name, (left, right)) if name in MIRRORED:
                for kind, subject, value in [(name, left, right), (MIRRORED[name], right, left)]:
                    draw = self.step(subject)
                    if isinstance(draw, Draw) and draw.noise not in taken | self.noises(draw.mechanism, value):
                        return self.add(Closed(kind, (draw.mechanism, value)))
        return number
