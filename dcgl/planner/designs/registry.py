"""The designs that the resolver asks, in order."""

from dcgl.planner.designs import threshold
from dcgl.planner.designs.question import Design

DESIGNS: tuple[Design, ...] = (Design(threshold.estimand, threshold.hint),)
