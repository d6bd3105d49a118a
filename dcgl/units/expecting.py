"""A unit whose mean was fitted as a mean."""

from dataclasses import dataclass

from torch import Tensor

from dcgl.units.base import Ranked


@dataclass(frozen=True)
class Expecting(Ranked):
    """The best likelihood need not give the best mean, so a unit that was fitted for the one is told the other."""

    unit: Ranked
    expectation: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.unit.sample(noise)

    def draw(self, noise: Tensor) -> Tensor:
        return self.unit.draw(noise)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.unit.scores(value)

    def loglk(self, value: Tensor) -> Tensor:
        return self.unit.loglk(value)

    @property
    def mean(self) -> Tensor:
        return self.expectation

    @property
    def is_discrete(self) -> bool:
        return self.unit.is_discrete
