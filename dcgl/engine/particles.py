"""The particles on which a plan runs. Each is a row of the inputs, a branch of the enumeration, and random numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import log

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from dcgl.engine.proposals import ImportanceProposal
from dcgl.estimation.dataset import LONG, Dataset
from dcgl.estimation.weighted import group_sums, quantiles
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, uniform
from dcgl.planner.plan import Plan
from dcgl.units.scores import below

_EDGE = 2.0**-32
_DIGITS = 2**SobolEngine.MAXBIT


@dataclass(frozen=True)
class Population:
    """The distinct rows of some inputs."""

    values: dict[str, Tensor]
    log_shares: Tensor
    """[members, rows]"""
    counts: Tensor

    @classmethod
    def of(cls, names: tuple[str, ...], dataset: Dataset, members: Members) -> "Population":
        """A value that an experiment has set is no draw of an input, so such rows are left out."""
        rows = dataset.showing(names)
        first, kind = dataset.distinct_in(names, rows)
        values = {name: dataset.values[name] for name in names}
        if len(first) == len(dataset) > LONG:  # All the records differ, so none need be merged or copied.
            totals, counts = dataset.weight.new_empty(members.size, len(dataset)), dataset.count
            for member, weights in enumerate(chain.from_iterable(dataset.reweighed(dataset.weight, members))):
                totals[member] = weights
        else:
            totals = dataset.totals(kind.new_zeros(len(dataset)).masked_scatter(rows, kind), members, rows)
            counts = group_sums(dataset.count[rows], kind, len(first))
            values = {name: column.index_select(0, first) for name, column in values.items()}
        return cls(values, totals.div_(totals.sum(1, keepdim=True)).log_(), counts)

    @classmethod
    def blank(cls, device: torch.device) -> "Population":
        """One row with no cells, for a plan that reads none."""
        counts = torch.ones(1, dtype=torch.float64, device=device)
        return cls({}, counts.new_zeros(1, 1), counts)

    def __len__(self) -> int:
        return len(self.counts)

    def having(self, name: str, levels: Tensor) -> "Population":
        """The rows at any of these levels of an input, with their shares as they were; or all, if there is none."""
        rows = torch.isin(self.values[name], levels).nonzero()[:, 0]
        values = {other: column[rows] for other, column in self.values.items()}
        return Population(values, self.log_shares[:, rows], self.counts[rows]) if len(rows) else self

    def thinned(self, size: int) -> "Population":
        """A systematic resample of so many rows by the first member's shares, unless it has no more than that."""
        if len(self) <= size:
            return self
        rows = self.row_at((torch.arange(size, dtype=torch.float64, device=self.counts.device) + 0.5) / size)
        values = {name: column[rows] for name, column in self.values.items()}
        return Population(values, torch.full_like(self.log_shares[:, :size], -log(size)), self.counts[rows])

    def row_at(self, uniforms: Tensor) -> Tensor:
        return inverse_cdf(self.log_shares[0].exp(), uniforms)


@dataclass
class Particles:
    """Tensors are [members or 1, points or 1, particles or 1]. A plan's draws take their random numbers in turn."""

    cells: dict[str, Tensor]
    log_weight: Tensor
    scores: Tensor
    """The random numbers along a last axis, as Normal scores, which can lie far out in either tail."""
    seed: int
    branch: Tensor
    """The levels of the enumerated nodes, as the digits of one number."""
    rows: Tensor
    """How many rows of the data each particle stands for."""
    row: Tensor | None = None
    """Which distinct row each has, if they go through the rows in order."""
    may_thin: bool = False
    """Whether only their weighted sum is wanted, so that those without weight may be dropped."""
    from_proposal: bool = False
    """Whether they are drawn toward the evidence, and so may reach where plain ones never do."""
    is_stratified: bool = False
    """Whether just one noise is drawn, by random numbers that are under their median in half of every row's draws."""

    def __len__(self) -> int:
        return self.scores.shape[2]

    def normal(self, count: int) -> Tensor:
        taken, self.scores = self.scores.tensor_split([count], -1)
        return taken

    def random(self, count: int) -> Tensor:
        return below(self.normal(count)).clamp(max=1 - 2.0**-53)

    def keep(self, kept: Tensor) -> None:
        assert self.row is not None
        self.cells = {name: values[..., kept] for name, values in self.cells.items()}
        self.scores, self.branch = self.scores[:, :, kept], self.branch[..., kept]
        self.rows, self.row = self.rows[kept], self.row[kept]

    def drawn_from(self, proposal: ImportanceProposal | None) -> "Particles":
        """With importance weights. The proposal takes the last random number to pick its component."""
        if proposal is None:
            return self
        scores, log_weight = proposal.sample(self.scores[..., :-1], below(self.scores[..., -1]))
        return replace(self, scores=scores, log_weight=self.log_weight + log_weight, from_proposal=True)

    def digit(self, levels: int) -> Tensor:
        digit, self.branch = self.branch % levels, self.branch // levels
        return digit


def systematic(
    plan: Plan,
    population: Population,
    repeats: int,
    seed: int,
    chunk: int,
    log_weights: Tensor | None = None,
    proposal: ImportanceProposal | None = None,
    copies: int = 1,
) -> Iterator[Particles]:
    """Every row with every branch, each `repeats` times with its own run of a scrambled Sobol sequence.

    `log_weights` is [members, points, rows and branches], and takes the place of the rows' own shares. With `copies`,
    so many members each get numbers of their own, by a digital shift, which leaves them as evenly spread.
    """
    device = population.counts.device
    rng = generator(seed, "members")
    population = population if plan.reads_rows else Population.blank(device)
    branches = plan.branches
    dimensions = sum(draw.uniforms for draw in plan.draws) + bool(proposal)
    shifts = torch.randint(_DIGITS, (copies, 1, dimensions), generator=rng, device=rng.device).to(device)
    total = len(population) * branches * repeats
    has_one_noise = len({draw.noise for draw in plan.draws if draw.uniforms}) == 1
    for start, uniforms in zip(range(0, total, chunk), sobol(total, dimensions, seed, chunk, device), strict=True):
        index = torch.arange(start, start + len(uniforms), device=device) // repeats
        row = index // branches if plan.reads_rows else index.new_zeros(1)
        uniforms = uniforms[None]
        if copies > 1 and dimensions:
            uniforms = (((uniforms * _DIGITS).long() ^ shifts).double() + 0.5) / _DIGITS
        yield Particles(
            {name: values.index_select(0, row).view(1, 1, -1) for name, values in population.values.items()},
            (population.log_shares[:, None, row] if log_weights is None else log_weights[..., index]) - log(repeats),
            torch.special.ndtri(uniforms.clamp(_EDGE, 1 - _EDGE))[:, None],
            seed,
            (index % branches).view(1, 1, -1),
            population.counts[row],
            row if plan.reads_rows else None,
            plan.reads_rows and log_weights is None,
            is_stratified=has_one_noise and repeats % 2 == 0 and not proposal,
        ).drawn_from(proposal)


def independent(
    plan: Plan,
    population: Population,
    shape: tuple[int, int, int],
    rng: torch.Generator,
    proposal: ImportanceProposal | None = None,
) -> Particles:
    """Particles that are independent across members and points as well, as a table of draws needs."""
    dimensions = sum(draw.uniforms for draw in plan.draws) + bool(proposal)
    uniforms = uniform((*shape, dimensions + 1), rng, population.log_shares).clamp(min=2.0**-53)
    row = population.row_at(uniforms[..., 0])
    scores = torch.special.ndtri(uniforms[..., 1:])
    cells = {name: values[row] for name, values in population.values.items()}
    log_weight, branch = scores.new_zeros(1, 1, 1), row.new_zeros(1, 1, 1)
    return Particles(cells, log_weight, scores, rng.initial_seed(), branch, scores.new_ones(1)).drawn_from(proposal)


def sobol(total: int, dimensions: int, seed: int, chunk: int, device: torch.device) -> Iterator[Tensor]:
    """The start of a scrambled Sobol sequence, in chunks of [points, dimensions]. It is made on the CPU."""
    engine = SobolEngine(dimensions, scramble=True, seed=seed) if dimensions else None
    for start in range(0, total, chunk):
        size = min(chunk, total - start)
        yield engine.draw(size, dtype=torch.float64).to(device) if engine else torch.zeros(size, 0, device=device)


def inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The index into the weights' last axis that each uniform falls in."""
    return quantiles(torch.arange(weights.shape[-1], device=weights.device), weights, uniforms.contiguous())
