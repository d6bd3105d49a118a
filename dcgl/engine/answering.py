"""From a query's estimand to its answer."""

from array import array
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from math import inf, isnan

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Indices
from dcgl.diagnostics import Diagnostic, Log, listed
from dcgl.engine.checks import ESTIMATOR, Checks, flags_of, lowered, over_sweeps, place, warnings_of
from dcgl.engine.chunks import FEW_MEMBERS, chunks
from dcgl.engine.dependence import serially_dependent, staggered
from dcgl.engine.designs.feedback.tables import sample_histories
from dcgl.engine.designs.follow_up import past_follow_up, refused_past_follow_up
from dcgl.engine.designs.panel_draws import PanelDraws, draws_panel
from dcgl.engine.designs.survival import survival_summaries
from dcgl.engine.designs.task import DesignTask
from dcgl.engine.designs.treated_rows import NO_ROWS
from dcgl.engine.discontinuities import bias_corrected
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.gain_curve import curve_summary
from dcgl.engine.inference import Inferred, inferred
from dcgl.engine.intervals import band, p_values
from dcgl.engine.monte_carlo import MonteCarlo
from dcgl.engine.plug_in import Effort
from dcgl.engine.reductions import Axis
from dcgl.engine.runner import Runner
from dcgl.engine.sample_tables import sample
from dcgl.estimation.store import FactorStore
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS, LOGICAL, decode
from dcgl.model.graph import Query
from dcgl.model.options import Options
from dcgl.model.printer import show_level
from dcgl.model.typecheck import Checker
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator
from dcgl.parallel import parallel_map
from dcgl.planner.attribution import rests_on_data
from dcgl.planner.captioning import no_effect
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.designs.summary import DesignSummary, joined
from dcgl.planner.estimand import Estimand, Extreme, Slope, method_of
from dcgl.planner.influence.derivation import PLUG_IN
from dcgl.planner.policies import validated_policies
from dcgl.planner.resolver import measures, rows_in
from dcgl.planner.results import Column, Packed, Results
from dcgl.planner.sizes import DEFAULT_DRAWS
from dcgl.planner.sweeps import Points
from dcgl.report.answer import Answer

Fields = dict[str, Column]
"""The results, by the name of a `Result`'s field."""


@torch.no_grad()
def answer(query: Query, estimand: Estimand, store: FactorStore, synthetic: bool = False) -> Answer:
    """The query's answer. With `synthetic`, a sample's inputs come from their fitted density, and not the rows."""
    runner = replace(Runner.of(store), uses_fold_rules=bool(validated_policies(query.term, store.study.graph)))
    return Answering(query, estimand, runner, synthetic).answer()


@torch.no_grad()
def diagnosed_design(query: Query, estimand: Estimand, store: FactorStore) -> DesignSummary | None:
    """What the query's design has to show, with all of its tests."""
    return Answering(query, estimand, replace(Runner.of(store), is_diagnosis=True), False).answer().design


@torch.no_grad()
def points_of(query: Query, estimand: Estimand, store: FactorStore) -> Points:
    """The points of its sweep, in the order of its results."""
    return Answering(query, estimand, Runner.of(store), False).points


@dataclass
class Answering:
    """The work on one query. It gathers the `checks` that fail and further warnings, `notes`, as it goes."""

    query: Query
    estimand: Estimand
    runner: Runner
    synthetic: bool
    checks: Checks = field(default_factory=dict)
    notes: list[Diagnostic] = field(default_factory=list)
    summaries: list[DesignSummary] = field(default_factory=list)

    def answer(self) -> Answer:
        """Computes the results, and then lowers the verdict, flags them and warns as the failed checks require."""
        query, level = self.query, self.options.level
        fields = self._samples() if query.is_sample else self._estimates()
        if self.is_learned and not query.is_sample:
            for name in serially_dependent(self._without_designs, self.runner.store):
                self.checks["serial", name] = torch.ones(self.points.size, device=self.runner.store.device)
            for name in staggered(self._without_designs, self.runner.store):
                self.checks["staggered", name] = torch.ones(self.points.size, device=self.runner.store.device)
            self._add_gain_curves()
        for name in filter(self.runner.store.is_unconverged, self._ancestors):
            self.checks["unconverged", name] = torch.ones(self.points.size, device=self.runner.store.device)
        overall = {key: float(over_sweeps(share[None], self.axes)) for key, share in self.checks.items()}
        judgement = refused_past_follow_up(self.checks) or lowered(self.estimand.judgement, overall)
        if self.is_learned and not query.is_sample and not self.estimand.designs:
            self.summaries += survival_summaries(query.term, self.runner.store)
        design = joined(self.summaries)
        if judgement.verdict == "refused":
            return replace(Answer.of(query, judgement, level), design=design)
        size = self.points.size
        results = Results(size, self.points.labels(), fields | {"flags": flags_of(self.checks, size)})
        method = method_of(self.estimand, self.runner.strategies.values())
        diagnostics = *warnings_of(query, self.checks, overall), *self.notes
        estimators = sorted(name for kind, name in self.checks if kind == ESTIMATOR)
        estimator = ", ".join(estimators) or (PLUG_IN if self.is_learned else None)
        answered = Answer.of(query, judgement, level, method, results, diagnostics)
        return replace(answered, estimator=estimator, design=design)

    @cached_property
    def options(self) -> Options:
        return self.runner.store.study.graph.options.updated(self.query.settings)

    @cached_property
    def is_learned(self) -> bool:
        """Whether the data has any part in the answer. If not, it has no sampling error, and gets no interval."""
        study, terms = self.runner.store.declared, self.estimand.terms
        cases = measures(terms, rows_in(self.query, study, Log()))
        plans = [plan for case in cases for plan in self.runner.strategy(*case, self.synthetic).plans]
        terms += [step.term for plan in plans for _, step in plan.every_step if isinstance(step, Known)]
        parts = [part for term in (*terms, *self.query.sweeps) for part in t.walk(term)]
        means = [part for part in parts if isinstance(part, t.Reduce) and part.kind == "mean"]
        return (
            any(plan.factors or plan.cells for plan in plans)
            or any(isinstance(part, t.DesignTerm) for part in parts)
            or any(isinstance(part, t.Param | Slope | Extreme) or rests_on_data(part, study) for part in parts)
            or any(isinstance(it.values, t.RowsOf) and not it.values.path for mean in means for it in mean.sweeps)
            or any(isinstance(part, t.GridOf) and study.table and part.node not in study.table.values for part in parts)
        )

    @cached_property
    def monte_carlo(self) -> MonteCarlo:
        return MonteCarlo(self.runner, self.options, self.is_learned)

    @cached_property
    def axes(self) -> list[Axis]:
        return [*map(self.monte_carlo.axis, self.query.sweeps)]

    @cached_property
    def points(self) -> Points:
        points = Points()
        for sweep, axis in zip(self.query.sweeps, self.axes, strict=True):
            points = points.crossed(sweep, axis)
        return points

    @property
    def _without_designs(self) -> t.Term:
        """The query's term; or, if designs take some of its measures, the estimand's, which has only the others."""
        return self.estimand.term if self.estimand.term and self.estimand.designs else self.query.term

    @property
    def _ancestors(self) -> tuple[str, ...]:
        """The nodes that the query names, and all that is upstream of them or of its `param`s."""
        graph, names = self.runner.store.declared.graph, set(t.names_in(self._without_designs, ()))
        has_params = any(isinstance(part, t.Param) for part in t.walk(self.query.term))
        return graph.ordered(graph.ancestors(names & graph.nodes.keys() | (graph.parametric if has_params else set())))

    @cached_property
    def _checker(self) -> Checker:
        study = self.runner.store.declared
        return Checker(study.graph, study.domains, Log())

    def _add_gain_curves(self) -> None:
        """A policy's gain curve goes with one number that assigns it."""
        store, graph, term = self.runner.store, self.runner.store.study.graph, self.query.term
        assigned = {name for part in t.assignments_in(term) for name in graph.policies_in(part)}
        for name in validated_policies(term, graph):
            if name in assigned and not self.query.sweeps:
                units = store.dataset.units
                self.summaries += [
                    curve_summary(name, graph.policies[name], store.policies[name], self.options.level, units)
                ]

    def _samples(self) -> Fields:
        """The tables of draws that a `sample` query asks for, one for each point."""
        measure = self.estimand.term
        draws = self.options.draws or DEFAULT_DRAWS
        if isinstance(measure, GFormula):
            task = DesignTask(self.points, self.runner.store, Members(), self.summaries, False)
            return {"samples": sample_histories(measure, task, draws, self.options.seed)}
        assert isinstance(measure, t.Measure)
        members = Members(self.runner.store.options.folds if self.is_learned else 1)
        effort = Effort(members, generator(self.options.seed).initial_seed(), 3)
        evaluation = Evaluation(self.runner, effort, guards=self.is_learned and not self.synthetic)
        if self.synthetic and draws_panel(self.runner.store):
            panel = PanelDraws(measure, self.runner.store, draws, np.random.default_rng(effort.seed))
            return {"samples": [panel.columns(lambda part, rows: sample(part, rows, evaluation, 1, True)[0][:, :, 0])]}
        table, self.checks = sample(measure, self.points, evaluation, draws, self.synthetic)
        self._note_unless_finite(table)
        checker = self._checker.over(self.query.sweeps)
        columns = {
            label: decode(column.flatten(), checker.domain(arg).date)
            for label, arg, column in zip(measure.labels, measure.args, table, strict=True)
        }
        starts = range(0, self.points.size * draws, draws)
        return {"samples": [{label: it[start : start + draws] for label, it in columns.items()} for start in starts]}

    def _estimates(self) -> Fields:
        """The value, interval and band at every point of the sweep, from its chunks."""
        domain = self._checker.query(self.query)
        is_text = bool(self.estimand.term) and (domain.kind == "text" or domain.date)
        width = min(1, self.runner.store.dataset.members.size / FEW_MEMBERS) if self.is_learned else 1
        pieces = chunks(self.points.size, width)
        parts = list(parallel_map(partial(self._chunk, self.monte_carlo.among(len(pieces)), is_text), pieces.copy))
        for part, places in zip(parts, pieces, strict=True):
            place(self.checks, part.checks, places, self.points.size)
            self.summaries += part.summaries
        columns = {name: torch.cat([part.columns[name] for part in parts]) for name in parts[0].columns}
        candidates = [
            *map(cache(partial(_decoded, dates=domain.date)), (codes for part in parts for codes in part.candidates))
        ]
        fields: Fields = {"candidates": candidates} if candidates else {}
        if is_text:
            self._note_close_call(candidates)
            levels = decode(columns["value"], domain.date)
            return fields | {"value": [level if isinstance(level, str) else None for level in levels]}
        if not self.query.sweeps:
            columns.pop("band", None)
        elif "interval" in columns and "band" not in columns:
            columns["band"] = self._band(columns, [sups for part in parts for sups in part.sups])
        return fields | self._numbers(columns, _limits(self.query.term, self._checker))

    def _chunk(self, monte_carlo: MonteCarlo, is_text: bool, places: Indices) -> Inferred:
        def progress(share: float) -> None:
            done = (places[0] + share * len(places)) / self.points.size
            self.runner.store.progress(f"answering {self.query.name}", done)

        points = self.points.take(places)
        return inferred(self.estimand, points, replace(monte_carlo, progress=progress), self.points.size, is_text)

    def _band(self, columns: dict[str, Tensor], sups: list[Tensor]) -> Tensor:
        """The sup-t band of the whole sweep. `sups` has each replicate's greatest t statistic in each chunk.

        Every chunk has the same first replicates, so the greatest over the chunks is that over the sweep.
        """
        if not sups:
            return columns["interval"]
        count = min(map(len, sups))
        overall = torch.stack([part[:count] for part in sups]).amax(0)
        centre = columns["value"][:, None] if "value" in columns else columns["bounds"]
        return band(centre, columns["interval"], overall, self.options.level, self.runner.store.dataset.units)

    def _numbers(self, columns: dict[str, Tensor], limits: tuple[float, float]) -> Fields:
        """The results within the `limits` of the term, with p-values. NaN where undefined or past the follow-up."""
        known = torch.ones_like(columns["mc_error"], dtype=torch.bool)
        fields = Fields()
        is_followed = ~reduce(torch.logical_or, past_follow_up(self.checks).values(), ~known)
        if "value" in columns:
            self._note_unless_finite(columns["value"])
            value = columns["value"].clamp(*limits) + 0.0
            known = value.isfinite() & is_followed
            fields["value"] = _packed(value, known)
        fields["mc_error"] = _packed(columns["mc_error"], known)
        for name in sorted(columns.keys() & {"interval", "band", "bounds"}):
            ends = columns[name].clamp(*limits)
            fields[name] = _packed(
                ends, (ends[:, 0] <= ends[:, 1]) & (is_followed if name == "bounds" else known & is_followed)
            )
        null = no_effect(self.query.term)
        is_share = any(isinstance(part, t.Attribution) for part in t.walk(self.query.term))
        if null is not None and not is_share and columns.keys() >= {"value", "interval"}:
            fields["p_value"] = _packed(self._p_values(columns["value"], columns["interval"], null), known)
        return fields

    def _p_values(self, value: Tensor, ends: Tensor, null: float) -> Tensor:
        """At a threshold, the interval lies around a bias-corrected estimate, and so does the test."""
        term, dataset = self.estimand.term, self.runner.store.dataset
        centre = ends.mean(1) if term and bias_corrected(term) != term else value
        replicates = dataset.members.replicates
        return p_values(centre, ends, null, self.options.level, replicates, dataset.units)

    def _note_close_call(self, candidates: list[tuple[t.Level, ...] | None]) -> None:
        if close := [levels for levels in candidates if levels and len(levels) > 1]:
            where = f", and so on at {len(close):,} of {len(candidates):,} points" if len(candidates) > 1 else ""
            message = f"the data does not decide among {listed(map(show_level, close[0]))}{where}"
            self._note("close-call", message, "compare the levels' values and intervals")

    def _note_unless_finite(self, values: Tensor) -> None:
        if not values.isfinite().all() and NO_ROWS not in self.checks:
            hint = "look for a missing cell, a division by zero, the log of a value not above 0, or a density of 0"
            self._note("not-finite", "it is not a finite number everywhere", hint)

    def _note(self, code: str, message: str, hint: str) -> None:
        self.notes.append(Diagnostic(code, self.query.span, f"{self.query.name}: {message}", hint, severity="warning"))


def _decoded(codes: frozenset[float], dates: bool) -> tuple[t.Level, ...] | None:
    return None if any(map(isnan, codes)) else tuple(sorted(decode(np.array([*codes]), dates)))


def _packed(column: Tensor, known: Tensor) -> Packed:
    ends = torch.where(known, column.reshape(len(known), -1).T, torch.nan).double().cpu()
    return Packed(*(array("d", end.numpy().tobytes()) for end in ends))


def _limits(term: t.Term, checker: Checker) -> tuple[float, float]:
    """The values that the term can have at all."""
    match term:
        case t.Measure("P"):
            return 0.0, 1.0
        case t.Measure("density" | "var" | "sd") | t.Op("exp" | "sqrt" | "abs"):
            return 0.0, inf
        case t.Measure("E" | "quantile", (t.In(_, body) | t.At(body), *rest)):
            return _limits(replace(term, args=(body, *rest)), checker)
        case t.Measure("E" | "quantile", (t.Var() as node, *_)) if (domain := checker.domain(node)).closed:
            return float(min(domain.levels)), float(max(domain.levels))
        case t.Measure("E", (t.Op(name),)) if name in (*COMPARISONS, *LOGICAL):
            return 0.0, 1.0
        case t.Reduce("min" | "max" | "mean", body):
            return _limits(body, checker)
        case t.Op("add" | "mul" | "div", args) if all(_limits(arg, checker)[0] >= 0 for arg in args):
            return 0.0, inf
    return -inf, inf
