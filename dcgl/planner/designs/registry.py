"""The designs that the resolver asks, in order."""

from dcgl.planner.designs.question import Design

DESIGNS: tuple[Design, ...] = ()
