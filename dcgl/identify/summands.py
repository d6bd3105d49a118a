"""An expectation is split over its sums before it is judged."""

from itertools import product

from dcgl.identify.worlds import Apply, Worlds

MAX_SUMMANDS = 256
"""A product that would have more is left whole."""


def summands(worlds: Worlds, root: int) -> list[int]:
    """Steps that add up to the root: its expression, multiplied out."""
    apply, zero = worlds.apply, worlds.constant(0.0)
    split: dict[int, list[int]] = {}
    for number in sorted(worlds.ancestors([root])):
        parts = [number]
        match worlds.steps[number]:
            case _ if number in worlds.fixed:
                pass
            case Apply("add", (left, right)):
                parts = split[left] + split[right]
            case Apply("sub", (left, right)):
                parts = split[left] + [apply("neg", part) for part in split[right]]
            case Apply("neg", (operand,)):
                parts = [apply("neg", part) for part in split[operand]]
            case Apply("mul", (left, right)) if len(split[left]) * len(split[right]) <= MAX_SUMMANDS:
                parts = [apply("mul", *pair) for pair in product(split[left], split[right])]
            case Apply("div", (top, bottom)):
                parts = [apply("div", part, bottom) for part in split[top]]
            case Apply("if", (condition, then, otherwise)):
                parts = [apply("if", condition, part, zero) for part in split[then]]
                parts += [apply("if", condition, zero, part) for part in split[otherwise]]
        split[number] = parts if len(parts) <= MAX_SUMMANDS else [number]
    return split[root]
