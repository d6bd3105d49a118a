"""Attribution: the target is moved from one state to another, a node at a time, and each node is credited its step.

For an anomaly the noise moves from a fresh draw to the row's. For a change the mechanisms move from one period's to the
other's. For a variance the noise moves from one draw to a second, and a step counts by half of the whole move.
The credits are Shapley values, as in Budhathoki et al. (2021, 2022).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, log2

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.attribution_periods import Period, Values
from dcgl.engine.checks import Checks, place
from dcgl.engine.cost import LEARNED_COST
from dcgl.engine.particles import sobol
from dcgl.engine.plug_in import FEW_DRAWS, MAX_WORK, Effort, Evaluated, Trace
from dcgl.engine.row_subsets import SCRAMBLES
from dcgl.engine.runner import Runner
from dcgl.engine.shapley import coalitions, shapley
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode, encode
from dcgl.nn.chunks import MAX_HELD
from dcgl.nn.seeds import generator, uniform
from dcgl.planner.attribution import Game
from dcgl.planner.estimand import rewritten
from dcgl.planner.plan import FactorKey
from dcgl.planner.sweeps import Points, variables_in
from dcgl.units import Unit
from dcgl.units.categorical import gumbel
from dcgl.units.scores import MAX_SCORE

LEAST_DRAWS = 4
_EDGE = 2.0**-31
_ROUNDING = 1e-10


def attributed(term: t.Attribution, points: Points, runner: Runner, effort: Effort, guards: bool) -> Evaluated:
    """Points that differ in the node alone share one game."""
    store = runner.store
    cases, case_of = points.distinct(set().union(*map(variables_in, (term.target, *term.events))))
    scalars = cases.values.keys() - cases.rows.keys()
    settings, setting_of = cases.distinct(scalars)
    game = Game(term, store.declared, store.study)
    cost = coalitions(len(game.players)) * (len(game.players) + (LEARNED_COST - 1) * len(game.keys))
    draws, is_capped = _draws(game, effort, cost * cases.size * effort.chunks)

    # A last player stands for every node that has no part.
    values = torch.zeros(
        effort.members.size, cases.size, len(game.players) + 1, dtype=torch.float64, device=store.device
    )
    spread, effective_size = values.new_zeros(2, cases.size)
    checks: Checks = {}
    for index in range(settings.size):
        constants: dict[t.Term, t.Term] = {
            t.Swept(name, span=term.span): t.Const(decode(column)[index], span=term.span)
            for name, column in settings.values.items()
        }
        simulation = _Simulation(replace(game, term=rewritten(term, constants.get)), runner, effort, draws)  # type: ignore[arg-type]
        here = np.flatnonzero(setting_of == index)
        for rows, indices in cases.take(here).by_pattern(list(cases.rows)):
            given = [(row, name) for row, names in rows.items() for name in names if name in game.players]
            for at in np.array_split(
                here[indices], min(len(indices), ceil(len(indices) * draws / simulation.chunk_size))
            ):
                cells = {name: values.new_tensor(cases.take(at).cells(row, name)) for row, name in given}
                values[:, at, :-1], spread[at], effective_size[at] = simulation.run(cells, len(at))
                if guards:
                    place(checks, simulation.checks(cells), at, cases.size)

    places = {encode(name): index for index, name in enumerate(game.players)}
    codes = points.values[term.node.name] if isinstance(term.node, t.Swept) else [encode(term.node.value)] * points.size  # type: ignore[attr-defined]
    value, folds = values[:, case_of, [places.get(code, -1) for code in codes]], effort.members.folds
    centre = value[:folds].mean(0)
    measure = t.Measure("var", (term.target,), term.events, span=term.span)
    trace = Trace(measure, points, centre, spread[case_of], effective_size[case_of], draws, is_capped)
    checks["draws", ""] = (effective_size * effort.scrambles < FEW_DRAWS).float()
    value = torch.cat([centre.expand(folds, -1), value[folds:]])
    checks = {key: share[case_of] for key, share in checks.items()}
    return Evaluated(value, checks, [trace], cost * cases.size * draws * effort.scrambles)


def _draws(game: Game, effort: Effort, cost: int) -> tuple[int, bool]:
    """How many a scramble gets, and whether more effort would get it no more."""
    if effort.draws:
        return ceil(effort.draws / effort.scrambles), True
    most = max(LEAST_DRAWS, 1 << int(log2(max(1, MAX_WORK / (effort.members.size * cost)))))
    wanted = (2048 if not game.is_learned else 32 if game.term.kind == "anomaly" else 128) << effort.level
    return min(wanted, most) * SCRAMBLES // effort.scrambles, wanted >= most


@dataclass
class _State:
    """One end of the move. Tensors are [members or 1, 1, draws], with a last axis for Gumbel noise."""

    values: dict[str, Tensor]
    """The values of the roots, and of whatever else a row gives."""
    noise: dict[str, Tensor] = field(default_factory=dict)
    """Ranks as Normal scores; or for a node with Gumbel noise, that."""

    def at(self, draws: Tensor) -> "_State":
        return _State(*({name: part[name][:, :, draws] for name in part} for part in (self.values, self.noise)))


@dataclass
class _Simulation:
    """The Monte Carlo draws of one game: its two states, and the order in which the players join."""

    game: Game
    runner: Runner
    effort: Effort
    draws: int

    def __post_init__(self) -> None:
        game, self.rng = self.game, generator(self.effort.seed, "attribution")
        events = game.term.events if game.term.kind == "change" else (None, None)
        self.periods = [Period(game, self.runner.populations, self.effort.members, event) for event in events]
        names = tuple(dict.fromkeys(game.roots + game.players))
        (uniforms,) = sobol(self.draws, 2 * len(names), self.effort.seed, self.draws, self.runner.store.device)
        uniforms = uniforms.clamp(_EDGE, 1 - _EDGE).T.unflatten(0, (-1, 2))
        self.start, self.end = (self._fresh(names, uniforms[:, side], self.periods[side]) for side in (0, 1))
        if game.term.kind == "change":
            self.end.noise = self.start.noise
        self.join_order = uniform((len(game.players), self.draws), self.rng, uniforms.float())

    @cached_property
    def chunk_size(self) -> int:
        """How many draws to hold at once."""
        players = len(self.game.players)
        width = max(32, players, *self._gumbels.values())
        return max(1, MAX_HELD // (width * self.effort.members.size * coalitions(players)))

    def run(self, cells: Values, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Shapley values as [members or 1, rows, players]; and for each row, the spread and the effective draws."""
        steps, log_weights = [], []
        for index in torch.arange(rows * self.draws, device=self.join_order.device).split(self.chunk_size):
            draws = index % self.draws
            start, end = self.start.at(draws), self.end.at(draws)
            log_weight = index.new_zeros(1, 1, len(index), dtype=torch.float64)
            if self.game.term.kind == "anomaly":
                row = {name: column[index // self.draws].view(1, 1, -1) for name, column in cells.items()}
                end, log_weight = self._abducted(row, end, log_weight)
            steps.append(shapley(lambda inside: self._payoff(inside, start, end), self.join_order[:, draws]))  # noqa: B023
            log_weights.append(log_weight)
        step, log_weight = (torch.cat(parts, 2).unflatten(2, (rows, -1)) for parts in (steps, log_weights))
        if self.game.term.kind == "variance":
            step = step * step.sum(1, keepdim=True) / 2
        weight = log_weight.softmax(3).nan_to_num()
        effective_size = (1 / weight[: self.effort.members.folds, 0].square().sum(2)).nan_to_num(posinf=0).mean(0)
        step = torch.where(weight > 0, step, 0)
        means = (step * weight).sum(3).mT
        spread = (step[0].square().sum(0) * weight[0, 0]).sum(1).sqrt()
        return (
            torch.where(means.abs() < _ROUNDING * spread[:, None], 0, means),
            spread,
            torch.where(effective_size < self.draws / 2, effective_size, torch.inf),
        )

    def checks(self, cells: Values) -> Checks:
        """Poor fits; a row's cells beyond the data; and parents' values in one period that the other never shows."""
        checks: Checks = {}
        for period, other in zip(self.periods, self.periods[::-1], strict=True):
            for name, (key, factor) in period.factors.items():
                if factor.quality.misfit:
                    checks["misfit", name] = self.join_order.new_ones(())
                for parent in (period.dataset.values.keys() - self.game.period_nodes) & set(key.predictors):
                    column, weight = period.dataset.values[parent], other.dataset.weight
                    seen = column[(period.dataset.weight > 0) & ~column.isnan()]
                    if parent in cells:
                        checks["beyond", parent] = self._outside(parent, cells[parent], seen).float()
                    elif period.event and not self.game.graph.sources([parent]) <= set(self.game.period_nodes):
                        share = (weight @ self._outside(parent, column, seen).double() / weight.sum()).float()
                        checks["apart", parent] = share.maximum(checks.get(("apart", parent), share))
        return checks

    def _outside(self, name: str, values: Tensor, seen: Tensor) -> Tensor:
        if self.game.study.domains[name].closed:
            return ~torch.isin(values, seen.unique()) & ~values.isnan()
        return (values < seen.min()) | (values > seen.max())

    def _fresh(self, names: tuple[str, ...], uniforms: Tensor, period: Period) -> _State:
        state = _State(period.roots(uniforms[: len(self.game.roots)], self.rng))
        for name, ranks in zip(names, uniforms, strict=True):
            state.noise[name] = torch.special.ndtri(ranks).view(1, 1, -1)
            if levels := self._gumbels.get(name):
                state.noise[name] = gumbel(uniform((1, 1, self.draws, levels), self.rng, uniforms).clamp(min=_EDGE))
        return state

    @cached_property
    def _gumbels(self) -> dict[str, int]:
        """How many levels each node has whose noise is a Gumbel draw for each."""
        game, domains = self.game, self.game.study.domains
        nodes = [game.graph.nodes[name] for name in game.players if game.term.kind != "change"]
        named = [
            node.name for node in nodes if node.parents and node.family != "Ordinal" and domains[node.name].nominal
        ]
        return {name: len(domains[name].levels) for name in named if len(domains[name].levels) > 2}

    def _coupled(self, name: str, unit: Unit) -> Unit:
        return unit if name in self._gumbels and unit.gumbels else unit.ranked

    def _abducted(self, row: Values, fresh: _State, log_weight: Tensor) -> tuple[_State, Tensor]:
        """The row's noise. Cells that it lacks are drawn, and weighed by the likelihood of those downstream."""
        game, period = self.game, self.periods[0]
        state = _State(dict(row))
        after_missing = game.graph.descendants(set(game.players) - set(row))
        values = dict(row)
        for name in game.players:
            if name in game.roots:
                if name not in row:
                    key = FactorKey(name, tuple(root for root in game.roots if root in values))
                    unit = period.conditional(key, period.store.get(key), values, {})
                    state.values[name] = values[name] = unit.ranked.sample(fresh.noise[name])
                continue
            unit = self._coupled(name, period.unit(name, values))
            noise = fresh.noise[name]
            if name in row:
                ranks = (-(-noise).exp()).exp() if name in self._gumbels else torch.special.ndtr(noise)
                noise = unit.abduct(row[name], ranks).nan_to_num(0, MAX_SCORE, -MAX_SCORE)
                if name in after_missing:
                    log_weight = (log_weight + unit.loglk(row[name])).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
            else:
                values[name] = unit.sample(noise)
            state.noise[name] = noise
        return state, log_weight

    def _payoff(self, inside: Tensor, start: _State, end: _State) -> Tensor:
        """The target, where each node that is inside a coalition has made the move."""
        game, (before, after) = self.game, self.periods
        values: dict[str, Tensor] = {}
        intact: dict[str, Tensor] = {}
        for name, moved in zip(game.players, inside[:, None], strict=True):
            intact[name] = moved
            for parent in game.graph.sources(game.graph.nodes[name].parents):
                intact[name] = intact[name] & intact[parent]
            if name in game.roots:
                values[name] = torch.where(moved, end.values[name], start.values[name])
            elif game.term.kind == "change":
                old, new = (
                    period.unit(name, self._timed(values, state)).ranked.sample(state.noise[name])
                    for period, state in ((before, start), (after, end))
                )
                values[name] = torch.where(moved, new, old)
            else:
                mask = moved[..., None] if name in self._gumbels else moved
                noise = torch.where(mask, end.noise[name], start.noise[name])
                values[name] = self._coupled(name, before.unit(name, values)).sample(noise)
                if name in end.values:
                    # The row's own value stands, even where the fit thinks it impossible.
                    values[name] = torch.where(intact[name], end.values[name], values[name])
        target = before.value(game.term.target, values)
        return target.expand(len(target), inside.shape[1], next(iter(start.noise.values())).shape[2])

    def _timed(self, values: Mapping[str, Tensor], state: _State) -> Values:
        """A mechanism reads its own period's `period_nodes`, so that the passing of time counts as its change."""
        return {**values, **{name: state.values[name] for name in self.game.period_nodes}}
