"""The designs that the resolver asks, in order."""

from dcgl.planner.designs import before_after, feedback, threshold
from dcgl.planner.designs.question import StudyDesign

DESIGNS: tuple[StudyDesign, ...] = (
    StudyDesign(feedback.estimand, feedback.hint),
    StudyDesign(before_after.estimand, before_after.hint),
    StudyDesign(threshold.estimand, threshold.hint),
)
