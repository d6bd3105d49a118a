"""Fits factors. Each selects its own family, and the regressions that they ask for are fitted in batches."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torch import Tensor

from dcgl.data.study import Study
from dcgl.diagnostics import error
from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.families.candidates import MarginalSample
from dcgl.estimation.families.fits import FactorProblem
from dcgl.estimation.families.selection import FamilySelection
from dcgl.estimation.families.subsample import Subsample
from dcgl.estimation.hazards import HazardProblem
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.selection import regress
from dcgl.estimation.learners.task import Task
from dcgl.model.censoring import censored_in, hiding
from dcgl.model.options import Options
from dcgl.nn.factor import Factor
from dcgl.parallel import Progress
from dcgl.planner.plan import FactorKey
from dcgl.units.base import Written

MAX_SAMPLE = 100_000
"""On how many records, at most, families are compared and their shapes fitted. Means and spreads use all."""


def rows_of(key: FactorKey, study: Study, dataset: Dataset) -> Tensor:
    """The records that show a factor. Inputs that an experiment sets say nothing of how the others go with them,
    and a censored predictor is unknown."""
    inputs = set(key.predictors) & set(study.graph.inputs) if key.target in study.graph.inputs else ()
    unset = () if key.pooled else {key.target, *inputs}
    natural = {*unset, *key.regime.free}.difference(key.regime.held)
    is_shown = dataset.showing(natural, [key.target, *key.predictors], key.regime.held)
    return is_shown & ~censored_in(dataset.values, {*key.predictors, *hiding(study.graph, [key.target])})


@dataclass
class FactorFitter:
    """Fits one factor, or several that must be fitted together. Their keys must ask for the same capacity.

    Call `fit_means`, set `written` if it depends on the means, and then call `finish` or `cross_fits`.
    """

    study: Study
    dataset: Dataset
    options: dict[FactorKey, Options]
    progress: Progress
    written: dict[FactorKey, Written] = field(default_factory=dict)
    """The parameters that are written out, in each record. Until the spreads are fitted, only their names matter."""
    simple_only: bool = False
    """Whether to choose no flow or mixture unasked."""
    regressions: dict[str, RegressionFit] = field(default_factory=dict)
    """The regressions so far, by their tasks' names. A high-capacity task keeps its name, and so its seed."""
    _selections: dict[FactorKey, FamilySelection] = field(default_factory=dict)

    def __post_init__(self) -> None:
        dataset, study = self.dataset, self.study
        names = {name for key in self.options for name in key.predictors}
        self.encodings = {name: dataset.encoding(name, study.domains[name]) for name in names}
        self.weights = {}
        for key in self.options:
            present = rows_of(key, study, dataset)
            self._require_rows(key, present)
            self.weights[key] = dataset.weight * present

    def fit_means(self) -> "FactorFitter":
        """Fits the regressions that do not depend on the values of what is written out."""
        self._selections = {key: self._selection(key) for key in self.options if not self._has_hazards(key)}
        self._regress(task for selection in self._selections.values() for task in selection.first_tasks().values())
        return self

    def mean(self, key: FactorKey) -> Tensor | None:
        """The held-out mean or centre of a node whose family is declared."""
        tasks = self._selections[key].first_tasks()
        task = tasks.get("centre", tasks.get("mean"))
        return self.regressions[task.name].held_out if task else None

    def finish(self) -> dict[FactorKey, Factor]:
        """Each factor, fitted to all the rows."""
        return {key: fit.whole for key, fit in self.cross_fits().items() if key in self.options}

    def cross_fits(self) -> dict[FactorKey, CrossFit[Factor]]:
        """Each factor, beside its fit without each fold. The selections advance in step, one batch at a time.

        Where a simple family would not do, it is under the `mean_only` key, and what is better under the plain one.
        """
        for key, selection in self._selections.items():
            selection.problem = replace(selection.problem, written=self.written.get(key, {}))
        running = {key: selection.run() for key, selection in self._selections.items()}
        factors: dict[FactorKey, CrossFit[Factor]] = {}
        while running:
            asked: list[Task] = []
            for key, steps in list(running.items()):
                self.progress("choosing families", len(factors) / len(self.options))
                try:
                    asked += next(steps)
                except StopIteration as ended:
                    factors[key] = ended.value
                    del running[key]
            self._regress(asked)
        fits = {}
        for key in filter(self._has_hazards, self.options):
            hazards = HazardProblem(key, self.study, self.dataset, self.weights[key], self.options[key], self.progress)
            fits[replace(key, mean_only=False)] = hazards.factor()
        for key, selection in self._selections.items():
            if selection.simple_factor:
                fits |= {replace(key, mean_only=True): selection.simple_factor, key: factors[key]}
            else:
                fits[replace(key, mean_only=False)] = factors[key]
        return fits

    def _has_hazards(self, key: FactorKey) -> bool:
        """Whether it is of a censored node whose shape is left to the data."""
        node = self.study.graph.nodes[key.target]
        return node.censored is not None and node.family in (None, "Empirical")

    def _selection(self, key: FactorKey) -> FamilySelection:
        dataset = self.dataset
        weight = self.weights[key]
        declared = self.study.graph.nodes[key.target].distribution
        declared = None if declared is None or declared.family == "Input" else declared
        value = dataset.values[key.target]
        rows = dataset.sample(weight > 0, MAX_SAMPLE)
        if declared and declared.spike is not None:
            self._require_rows(key, (weight > 0) & (value != declared.spike))
        sample = Subsample(dataset, rows, weight[rows], value[rows])
        encodings = [self.encodings[name] for name in key.predictors]
        is_coarse = MarginalSample(sample.value, sample.weight).is_coarse
        written = self.written.get(key, {})
        inputs = self.study.graph.inputs
        endogenous = frozenset(key.predictors).difference(inputs)
        # The inputs' joint density takes a factor for each of them, and no debiased answer rests on it.
        quick = key.quick or (key.target in inputs and not (endogenous or key.rough or key.high_capacity))
        options = self.options[key]
        problem = FactorProblem(key, options, encodings, weight, sample, written, is_coarse, endogenous, quick)
        if self.study.graph.nodes[key.target].censored:
            problem = replace(problem, is_censored=censored_in(dataset.values, [key.target]))
        domain = self.study.domains[key.target]
        simple_only = self.simple_only or key.rough
        return FamilySelection(problem, declared, domain, self.regressions, simple_only)

    def _require_rows(self, key: FactorKey, rows: Tensor) -> None:
        if self.dataset.count @ rows.double() < self.dataset.members.folds:
            span = self.study.graph.nodes[key.target].span
            raise error("too-few-rows", span, f"there are too few rows to learn the distribution of {key.target}")

    def _regress(self, asked: Iterable[Task]) -> None:
        """Fits the tasks that are new. Candidates that ask for the same regression share it."""
        tasks = {task.name: task for task in asked if task.name not in self.regressions}
        what = "fitting spreads" if all(task.is_spread for task in tasks.values()) else "fitting means"
        if tasks:
            fits = regress([*tasks.values()], self.encodings, self.dataset, lambda _, share: self.progress(what, share))
            self.regressions.update(zip(tasks, fits, strict=True))
