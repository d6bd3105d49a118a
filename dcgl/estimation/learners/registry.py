"""The learners, by the names that the option `conditioner` takes."""

from pkgutil import resolve_name

from dcgl.estimation.learners.base import Learner
from dcgl.model.options import LEARNER_CLASSES

LEARNERS: dict[str, Learner] = {
    name: resolve_name(f"{__package__}.{place}")(name) for name, place in LEARNER_CLASSES.items()
}
MULTICLASS_FALLBACK = LEARNERS["network"]
"""It stands in for a learner that is asked for three or more classes and cannot fit them."""
QUICK_LEARNERS = [LEARNERS[name] for name in ("table", "linear", "splines")]
"""All that `auto` tries for a `quick` task, besides `MULTICLASS_FALLBACK`."""
