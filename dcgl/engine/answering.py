"""From a query's estimand to its answer."""

from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor

from dcgl.compiler.instruments import WEAK_BELOW
from dcgl.compiler.module import DeepCausalGraph
from dcgl.compiler.records import Members, generator
from dcgl.diagnostics import Diagnostic, Log
from dcgl.engine.estimation import Estimate, estimate, interval
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.measuring import Effort
from dcgl.engine.mishaps import REJECTION_SCORE, flags_of, lowered, warnings_of
from dcgl.engine.runner import Runner
from dcgl.engine.sampling import sample
from dcgl.engine.shares import Shares, merge, over_sweeps
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.graph import Query
from dcgl.model.options import Options
from dcgl.model.printer import show_level
from dcgl.model.typecheck import Checker
from dcgl.planner.answer import Answer, Result
from dcgl.planner.attribution import rests_on_data
from dcgl.planner.estimand import Consequence, Estimand, Extreme, Slope, rewritten
from dcgl.planner.planner import method_of
from dcgl.planner.resolver import measures, rows_in
from dcgl.planner.sizes import DEFAULT_DRAWS
from dcgl.planner.sweeps import Points, Rows

Fields = dict[str, Any]


@torch.no_grad()
def answer(query: Query, estimand: Estimand, module: DeepCausalGraph, synthetic: bool = False) -> Answer:
    """`synthetic` draws the inputs of a sample from their fitted density, and not from the rows."""
    return _Answering(query, estimand, Runner(module), synthetic).answer()


@dataclass
class _Answering:
    query: Query
    estimand: Estimand
    runner: Runner
    synthetic: bool
    shares: Shares = field(default_factory=dict)
    notes: list[Diagnostic] = field(default_factory=list)

    def answer(self) -> Answer:
        query, level = self.query, self.options.level
        fields = self._samples() if query.is_sample else self._numbers()
        overall = {key: float(over_sweeps(share[None], self.axes)) for key, share in self.shares.items()}
        judgement = lowered(self.estimand.judgement, overall)
        if judgement.verdict == "refused":
            return Answer.of(query, judgement, level)
        rows = zip(self.points.labels(), flags_of(self.shares, self.points.size), fields, strict=True)
        results = tuple(Result(at, flags=flags, **each) for at, flags, each in rows)
        method = method_of(self.estimand, self.runner.strategies.values())
        return Answer.of(
            query, judgement, level, method, results, (*warnings_of(query, self.shares, overall), *self.notes)
        )

    @cached_property
    def options(self) -> Options:
        return self.runner.module.study.graph.options.updated(self.query.settings)

    @cached_property
    def is_learned(self) -> bool:
        """Whether the data has any part in the answer."""
        study, terms = self.runner.module.declared, self.estimand.terms
        cases = measures(terms, rows_in(self.query, study, Log()))
        plans = [plan for case in cases for plan in self.runner.strategy(*case, self.synthetic).plans]
        terms += [step.term for plan in plans for _, step in plan.every_step if isinstance(step, Known)]
        parts = [part for term in (*terms, *self.query.sweeps) for part in t.walk(term)]
        averaged = [
            sweep.values
            for part in parts
            if isinstance(part, t.Reduce) and part.kind == "mean"
            for sweep in part.sweeps
        ]
        return (
            any(plan.factors or plan.cells for plan in plans)
            or any(isinstance(part, t.Param | Slope | Extreme) or rests_on_data(part, study) for part in parts)
            or any(isinstance(values, t.RowsOf) and not values.path for values in averaged)
            or any(isinstance(part, t.GridOf) and study.table and part.node not in study.table.values for part in parts)
        )

    @cached_property
    def evaluation(self) -> Evaluation:
        members = Members(self.runner.module.options.folds if self.is_learned else 1)
        effort = Effort(members, generator(self.options.seed).initial_seed(), 3)
        return Evaluation(self.runner, effort, guards=self.is_learned and not self.synthetic)

    @cached_property
    def axes(self) -> list[list[t.Level] | Rows]:
        return [self.evaluation.axis(sweep) for sweep in self.query.sweeps]

    @cached_property
    def points(self) -> Points:
        points = Points()
        for sweep, axis in zip(self.query.sweeps, self.axes, strict=True):
            points = points.crossed(sweep, axis)
        return points

    def _samples(self) -> list[Fields]:
        measure, draws = self.estimand.term, self.options.draws or DEFAULT_DRAWS
        assert isinstance(measure, t.Measure)
        table, self.shares = sample(measure, self.points, self.evaluation, draws, self.synthetic)
        self._note_unless_finite(table)
        columns = dict(zip(measure.labels, (decode(column.flatten()) for column in table), strict=True))
        starts = range(0, self.points.size * draws, draws)
        return [
            {"samples": {label: column[start : start + draws] for label, column in columns.items()}} for start in starts
        ]

    def _numbers(self) -> list[Fields]:
        study, term, bounds = self.runner.module.declared, self.estimand.term, self.estimand.bounds
        checker = Checker(study.graph, study.domains, Log())
        if term and checker.query(self.query).kind == "text":
            return self._levels(self._estimate(term))
        limits = _limits(self.query.term, checker)
        columns: dict[str, Tensor] = {}
        if bounds:
            low, high = (self._estimate(each, main=term is None) for each in (bounds.low, bounds.high))
            ends = low.value.nan_to_num(-inf, inf, -inf), high.value.nan_to_num(inf, inf, -inf)
            columns["bounds"] = torch.stack(ends, 1).sort(1).values.clamp(*limits)
            columns["mc_error"] = low.mc_error.maximum(high.mc_error)
            if self.is_learned and term is None:
                around = (
                    self._interval(low)[:, 0].nan_to_num(-inf, inf, -inf),
                    self._interval(high)[:, 1].nan_to_num(inf, inf, -inf),
                )
                columns["interval"] = torch.stack(around, 1).clamp(*limits)
        if term:
            found = self._estimate(term)
            self._note_unless_finite(found.value)
            columns |= {"value": found.value.clamp(*limits) + 0.0, "mc_error": found.mc_error}
            endless = [self._test(each) for each in self.estimand.consequences]
            if self.is_learned:
                columns["interval"] = self._allowing_for_instruments(term, self._interval(found), endless).clamp(
                    *limits
                )
        rows = (
            dict(zip(columns, row, strict=True))
            for row in zip(*(each.tolist() for each in columns.values()), strict=True)
        )
        return [_cleaned(row) for row in rows]

    def _estimate(self, term: t.Term, main: bool = True) -> Estimate:
        """A term that is not `main` stands beside the answer: it needs no interval, and raises no flag."""

        def progress(share: float) -> None:
            self.runner.module.progress(f"answering {self.query.name}", share)

        found = estimate(term, self.points, self.runner, self.options, self.is_learned, main, progress)
        merge(self.shares, {key: share for key, share in found.shares.items() if main or key[0] == "rejected"})
        return found

    def _interval(self, found: Estimate) -> Tensor:
        return torch.stack(interval(found, self.options.level, self.runner.module.records.units), 1)

    def _allowing_for_instruments(self, term: t.Term, ends: Tensor, endless: list[Tensor]) -> Tensor:
        """A ratio whose divisor may be near 0 is far from Normal, so the interval takes in one that stays valid."""
        everything = torch.tensor([-inf, inf], dtype=torch.float64)
        for points in endless:
            ends = torch.where(points[:, None], everything, ends)
        for slope in dict.fromkeys(each for each in t.walk(term) if isinstance(each, Slope)):
            for end in self.runner.module.slope(slope).interval(self.options.level):
                fixed: dict[t.Term, t.Term] = {slope: t.Const(end, span=slope.span)}
                there = (
                    self._estimate(rewritten(term, fixed.get), main=False).value[:, None]
                    if isfinite(end)
                    else everything[None]
                )
                ends = torch.stack([ends[:, 0].minimum(there.amin(1)), ends[:, 1].maximum(there.amax(1))], 1)
        return ends

    def _test(self, consequence: Consequence) -> Tensor:
        """Tests it against the data. Returns the points at which it is a divisor that may well be 0."""
        found = self._estimate(consequence.term)
        # A bound takes the worse side of each noisy cell, so the bootstrap's bias is taken off first.
        replicates = found.value.expand(2, -1) if found.replicates is None else found.replicates
        error = replicates.std(0) + 3 * found.mc_error + 1e-6
        score = (2 * found.value - replicates.mean(0)) / error
        merge(self.shares, {("rejected", consequence.assumption): score < -REJECTION_SCORE})
        if not consequence.divides or found.replicates is None:
            return torch.zeros(self.points.size, dtype=torch.bool)
        merge(self.shares, {("weak", "the treatment"): score**2 < WEAK_BELOW})
        return self._interval(found)[:, 0] <= 0

    def _levels(self, found: Estimate) -> list[Fields]:
        """A level has no interval, so say when the replicates often choose another."""
        values = decode(found.value)
        if (
            found.replicates is not None
            and (agreement := (found.replicates == found.value).double().mean(0)).min() < self.options.level
        ):
            share, chosen = float(agreement.min()), show_level(values[int(agreement.argmin())])
            self._note(
                "close-call",
                f"only {share:.0%} of bootstrap replicates choose {chosen}",
                "compare the levels' values and intervals",
            )
        return [{"value": value if isinstance(value, str) else None} for value in values]

    def _note_unless_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            hint = "look for a division by zero, the log of a value that is not positive, or a density of 0"
            self._note("not-finite", "it is not a finite number everywhere", hint)

    def _note(self, code: str, message: str, hint: str) -> None:
        self.notes.append(Diagnostic(code, self.query.span, f"{self.query.name}: {message}", hint, severity="warning"))


def _cleaned(row: Fields) -> Fields:
    """Without a value that is not finite, or an interval that is unknown."""
    if not isfinite(row.get("value", 0)):
        row = {key: value for key, value in row.items() if key == "bounds"}
    pairs = {
        key: tuple(row[key]) if row[key][0] <= row[key][1] else None for key in ("interval", "bounds") if key in row
    }
    return row | pairs


def _limits(term: t.Term, checker: Checker) -> tuple[float, float]:
    """The values that the term can have at all."""
    match term:
        case t.Measure("P"):
            return 0.0, 1.0
        case t.Measure("density" | "var" | "sd"):
            return 0.0, inf
        case t.Measure("E" | "quantile", (t.Var() | t.In(_, t.Var()) as arg, *_)) if (
            domain := checker.domain(arg)
        ).closed:
            return float(min(domain.levels)), float(max(domain.levels))
    return -inf, inf
