"""Randomised quasi-Monte Carlo (Owen 1995): a term is evaluated under several scrambles of a Sobol sequence.

Their spread is the Monte Carlo error, and the draws grow until it no longer matters. The tolerances and budgets are
heuristics, which trade time for precision.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, log2, sqrt

import torch
from torch import Tensor

from dcgl.engine.checks import Checks, drop_repeated_warning, impossible, merge
from dcgl.engine.evaluation import Evaluation, TermCache
from dcgl.engine.intervals import ROUNDING, Estimate, standard_deviation
from dcgl.engine.plug_in import FEW_DRAWS, MAX_WORK, Effort, Trace, central_value
from dcgl.engine.reductions import Axis
from dcgl.engine.row_subsets import SCRAMBLES
from dcgl.engine.runner import Runner
from dcgl.estimation.dataset import LONG, MIN_REPLICATES
from dcgl.model import terms as t
from dcgl.model.options import Options
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator
from dcgl.planner.sweeps import Points

VALUE_TOLERANCE = 0.05
"""The Monte Carlo error to reach, as a share of the standard error."""
WRITTEN_TOLERANCE = 2e-4
"""The Monte Carlo error to reach where nothing is learned, as a share of the spread of what is averaged."""
REPLICATE_TOLERANCE = 0.3
"""The error of a replicate's move, as a share of the standard error. It adds at most 5% to an interval."""
REPLICATE_WORK = 2**25
"""The draws of nodes that all the replicates together may take, unless that leaves too few of them."""
MANY_POINTS, FEW_SCRAMBLES = 2**10, 2
"""With over `MANY_POINTS`, the replicates' draws are pooled into `FEW_SCRAMBLES`. Each scramble repeats the work that
needs no draws, which is most of it if a point has only a draw or two. The many points show the error well enough."""
UNSEEN_EVENT_DRAWS = 2**18
"""How long to look for an event that has not occurred yet."""


@dataclass(frozen=True)
class _Round:
    """A term under every scramble, at one level of effort."""

    members: Members
    level: int
    values: Tensor
    """[scrambles, members, points]"""
    traces: list[tuple[Trace, ...]]
    """For each plan that drew random numbers, its trace in each scramble."""
    checks: Checks
    work: int

    @property
    def rounding(self) -> Tensor:
        return ROUNDING * self.values[:, 0].nanmean(0).abs()

    @property
    def reads_subsets(self) -> bool:
        """Whether the scrambles read different rows."""
        return any(traces[0].reads_subset for traces in self.traces)


@dataclass(frozen=True)
class MonteCarlo:
    """Estimates a term with its bootstrap replicates, and with as many draws as its Monte Carlo error needs."""

    runner: Runner
    options: Options
    is_learned: bool
    """Whether the data has any part in the answer."""
    chunks: int = 1
    """How many chunks of a sweep share the budget."""
    progress: Callable[[float], None] | None = None
    cache: TermCache = field(default_factory=TermCache)

    def among(self, chunks: int) -> "MonteCarlo":
        return replace(self, chunks=self.chunks * chunks)

    def axis(self, sweep: t.Sweep) -> Axis:
        members = Members(self.runner.store.options.folds if self.is_learned else 1)
        return Evaluation(self.runner, Effort(members, 0)).axis(sweep)

    def estimate(self, term: t.Term, points: Points, checks: Checks, replicated: bool = True) -> Estimate:
        """The term's value, Monte Carlo error and bootstrap replicates. Adds to `checks` what its measures find.

        A first round runs the fit alone, and a second its replicates too. The first then gets more draws, until its
        error is small beside the standard error. Unless `replicated` there is no second, and `WRITTEN_TOLERANCE` holds.
        """
        store, learned = self.runner.store, self.is_learned
        folds = store.options.folds
        is_long = learned and len(store.dataset) > LONG
        kinds = {part.kind for part in t.walk(term) if isinstance(part, t.Reduce | t.Measure)}
        jumps = not kinds.isdisjoint(("quantile", "argmin", "argmax"))
        # A search for unlikely evidence serves one chunk alone.
        runner = replace(self.runner, proposals={}) if self.chunks > 1 else self.runner
        run = partial(
            replace(self, runner=runner, cache=self.cache.for_chunk())._run, term, points, is_long or not jumps
        )

        first = run(Members(folds) if learned and not is_long else Members(), 0, guards=learned)
        current = _refined(run, first, lambda _: 0)
        _require_evidence(current)
        moves = first.values.new_zeros(0, points.size)
        if learned and replicated:
            affordable = REPLICATE_WORK // (folds * max(1, current.work) * self.chunks)
            members = Members(folds, min(store.dataset.members.rounds, max(ceil(MIN_REPLICATES / folds), affordable)))
            may_pool = points.size > MANY_POINTS and not current.reads_subsets and not jumps
            run_replicates = partial(run, scrambles=FEW_SCRAMBLES if may_pool else SCRAMBLES)
            bootstrap = _refined(run_replicates, run_replicates(members, current.level), _noise_in_replicates)
            moves = central_value(bootstrap.values, jumps)[folds:] - central_value(bootstrap.values[:, 0], jumps)
        if current.traces:
            standard_error = standard_deviation(moves) if len(moves) else moves.new_zeros(points.size)
            current = _refined(run, current, partial(_noise_in_value, standard_error=standard_error))

        merge(checks, {key: share for key, share in first.checks.items() if key[0] not in ("draws", "rows")})
        merge(checks, current.checks)
        drop_repeated_warning(checks)
        value = central_value(current.values[:, 0], jumps)
        error = _mc_error(current.values[:, 0])
        return Estimate(value, error * (error > current.rounding), value + moves)

    def _run(
        self,
        term: t.Term,
        points: Points,
        may_split: bool,
        members: Members,
        level: int,
        guards: bool = False,
        scrambles: int = SCRAMBLES,
    ) -> _Round:
        """The term under each scramble, or under one if it takes no random numbers. Each `level` doubles the draws.

        With `may_split`, each scramble reads its own subset of a long table, and each member gets its own draws.
        """
        passes = []
        values = []
        checks = Checks()
        for scramble in range(scrambles):
            runner = replace(self.runner, turn=(scramble, level) if may_split else None)
            seed = generator(self.options.seed, scramble).initial_seed()
            effort = Effort(members, seed, level, self.options.draws, self.chunks, scrambles)
            passes.append(Evaluation(runner, effort, guards and not scramble, self.cache))
            values.append(passes[-1].value(term, points, checks).expand(members.size, points.size))
            if self.progress:
                self.progress((scramble + 1) / scrambles)
            if not passes[-1].traces or (len(passes) == SCRAMBLES // 2 and _half_will_do(passes[0])):
                break
        traces = list(zip(*(evaluation.traces for evaluation in passes), strict=True))
        return _Round(members, level, torch.stack(values), traces, checks, passes[0].work)


def _refined(run: Callable[[Members, int], _Round], current: _Round, excess: Callable[[_Round], float]) -> _Round:
    """Runs more draws while `excess`, the Monte Carlo error over its tolerance, is above 1 and the budget lasts."""
    while not all(traces[0].is_capped for traces in current.traces):
        # Scrambles that read different rows differ by their rows, which no more draws would mend.
        if (ratio := max(0 if current.reads_subsets else excess(current), _lack_of_draws(current))) <= 1:
            break
        current = run(current.members, current.level + min(4, ceil(1.3 * log2(min(ratio, 100)))))
    return current


def _half_will_do(first: Evaluation) -> bool:
    """Whether the fewest draws are over the budget already, and the members' own draws make up for fewer scrambles."""
    is_over = first.work * first.effort.members.size > SCRAMBLES * MAX_WORK * len(first.traces)
    are_apart = all(trace.copies > 1 and not trace.reads_subset for trace in first.traces)
    return is_over and are_apart and not (first.effort.level or first.effort.draws)


def _mc_error(values: Tensor) -> Tensor:
    """The standard error of the mean over the scrambles, which are the first axis."""
    if len(values) == 1:
        return torch.zeros_like(values[0])
    return (standard_deviation(values - values.nanmedian(0).values) / (~values.isnan()).sum(0).sqrt()).nan_to_num()


def _excess(error: Tensor, tolerance: Tensor) -> float:
    """How many times too large the errors are. Each is itself uncertain, so a few among many may be somewhat over."""
    ratios = torch.where(error > 0, error / tolerance, 0).nan_to_num(0, 100).sort().values
    return max(float(ratios[int(0.9 * len(ratios))]), float(ratios[-1]) / 3)


def _noise_in_replicates(current: _Round) -> float:
    moves = current.values[:, current.members.folds :] - current.values[:, :1]
    tolerance = REPLICATE_TOLERANCE * standard_deviation(moves.nanmean(0)) + current.rounding
    return _excess(_mc_error(moves).square().mean(0).sqrt(), tolerance)


def _noise_in_value(current: _Round, standard_error: Tensor) -> float:
    error = _mc_error(current.values[:, 0])
    certain = standard_error <= current.rounding
    ratios = [_excess(torch.where(certain, 0, error), VALUE_TOLERANCE * standard_error)]
    if certain.all() or (certain & (error > current.rounding)).any():
        for traces in current.traces:
            values = torch.stack([trace.value for trace in traces])
            spread = torch.stack([trace.spread for trace in traces]).nanmean(0)
            ratios.append(_excess(_mc_error(values), WRITTEN_TOLERANCE * spread + ROUNDING * values.nanmean(0).abs()))
    return max(ratios)


def _lack_of_draws(current: _Round) -> float:
    """Above 1 while the effective sample size is too small, or an event that is asked about has never occurred."""
    ratios = [0.0]
    for traces in current.traces:
        effective_size = torch.stack([trace.effective_size for trace in traces]).amin(0) * len(traces)
        ratios.append(float((4 * FEW_DRAWS / effective_size).max().sqrt()))
        never = (torch.stack([trace.spread for trace in traces]) == 0).all()
        if never and traces[0].measure.kind in ("P", "density", "E"):
            ratios.append(sqrt(UNSEEN_EVENT_DRAWS / (traces[0].particles * traces[0].points.size * len(traces))))
    return max(ratios)


def _require_evidence(current: _Round) -> None:
    for traces in current.traces:
        if (empty := (torch.stack([trace.effective_size for trace in traces]) == 0).all(0)).any():
            first = traces[0]
            raise impossible(first.measure, first.points, int(empty.int().argmax()), draws=first.particles * SCRAMBLES)
