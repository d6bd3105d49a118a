"""The designs that the resolver asks, in order."""

from dcgl.planner.designs import before_after, feedback, threshold
from dcgl.planner.designs.question import Design

DESIGNS: tuple[Design, ...] = (
    Design(feedback.estimand, feedback.hint),
    Design(before_after.estimand, before_after.hint),
    Design(threshold.estimand, threshold.hint),
)
