"""The designs that the resolver asks, in order."""

from dcgl.planner.designs import feedback, threshold
from dcgl.planner.designs.question import Design

DESIGNS: tuple[Design, ...] = (
    Design(feedback.estimand, feedback.hint),
    Design(threshold.estimand, threshold.hint),
)
