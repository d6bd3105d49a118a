"""Whether the data shows what a strategy assigns, given the past that it leads to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.engine.designs.feedback.simulation import Simulation
from dcgl.units.scores import below

UNLIKELY, FAR_TAIL = 0.01, 0.001
"""An assigned level with a smaller propensity is unlikely, and so is a number with a smaller tail. Set by judgement."""
LINE_HOLDS = 0.5
"""A judgement: a mechanism that is linear in its rows is trusted in their tails, unless most histories are there."""


@dataclass
class OverlapOverTime:
    """Gathers, block by block, the share of the histories at risk that fail a check at each instance."""

    dynamics: Dynamics
    assignments: frozenset[tuple[int, int]]
    """The natural instance and the value of each assigned node."""
    _shares: dict[tuple[str, str, int], list[float]] = field(default_factory=lambda: defaultdict(list))

    def shares(self) -> Iterator[tuple[str, str, float]]:
        """The kind of check, the model's node and the share, for each instance."""
        return ((kind, node, sum(shares) / len(shares)) for (kind, node, _), shares in self._shares.items())

    def check_propensities(self, simulation: Simulation) -> None:
        """Where an assigned value is unlikely given the past. A mechanism of one period is not fitted just for this."""
        for natural, value in sorted(self.assignments):
            source = self.dynamics.source_of(natural)
            is_checked = source and (source.is_shared or source.name in self.dynamics.unrolled.timeline.constant)
            if not (source and is_checked and (at_risk := simulation.at_risk(natural)).any()):
                continue
            unit, assigned = simulation.unit(natural), simulation.value(value).view(1, 1, -1)
            if self.dynamics.study.domains[source.name].closed:
                is_unlikely = unit.loglk(assigned).exp() < UNLIKELY
            else:
                low, high = map(below, unit.ranked.scores(assigned))
                is_unlikely = (high < FAR_TAIL) | (low > 1 - FAR_TAIL)
            share = float(is_unlikely.flatten()[at_risk].double().mean())
            self._shares["unusual", source.key.target, natural].append(share)

    def check_support(self, number: int, outside: dict[str, Tensor], kept: Tensor) -> None:
        """Where an instance reads an assigned value that is `outside` all those in the rows of its mechanism."""
        source, places = self.dynamics.source_of(number), self.dynamics.unrolled.places
        assert source is not None
        for predictor, argument in zip(source.key.predictors, source.arguments, strict=True):
            if argument in self._assigned and predictor in outside and len(kept):
                is_level = self.dynamics.study.domains[argument].closed
                kind, node = ("unseen", source.name) if is_level else ("beyond", argument)
                self._shares[kind, places[node].node, number].append(float(outside[predictor][kept].double().mean()))

    def check_drift(self, number: int, in_tails: dict[str, Tensor], kept: Tensor) -> None:
        """Where the assignments have moved what an instance reads into the tails of its mechanism's rows.

        Each step may be likely, and yet a long run of them lead where hardly any unit has been.
        """
        source, places = self.dynamics.source_of(number), self.dynamics.unrolled.places
        assert source is not None
        least = LINE_HOLDS if self.dynamics.mechanism(source).fit.whole.conditioner == "linear" else 0
        for predictor, argument in zip(source.key.predictors, source.arguments, strict=True):
            if argument in self._moved and predictor in in_tails and len(kept):
                share = float(in_tails[predictor][kept].double().mean())
                self._shares["drifts", places[argument].node, number].append(share * (share > least))

    @cached_property
    def _moved(self) -> set[str]:
        return set(self.dynamics.study.graph.descendants(self._assigned)) - self._assigned

    @cached_property
    def _assigned(self) -> set[str]:
        instances = self.dynamics.worlds.instances(natural for natural, _ in self.assignments)
        return {instance.node for instance in instances.values()}
