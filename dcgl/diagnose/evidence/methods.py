"""A paragraph of methods for a paper. Each sentence comes from what was done for the answer."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version

from dcgl.diagnostics import Log, listed
from dcgl.engine.debiasing.estimator import nuisances_for
from dcgl.engine.runner import Runner
from dcgl.estimation.store import FactorStore
from dcgl.identify.events import RowNodes
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.name_lists import as_ranges
from dcgl.model.printer import show, show_name
from dcgl.planner.answer import AnswerData
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.designs.limits import Limit
from dcgl.planner.estimand import Estimand, Slope
from dcgl.planner.influence.derivation import LOCAL, ONE_STEP, PLUG_IN, SAMPLE
from dcgl.planner.influence.plans import Stage
from dcgl.planner.plan import FactorKey
from dcgl.planner.policies import policy_steps, validated_policies
from dcgl.planner.resolver import measures, rows_in
from dcgl.report.tables import design_line
from dcgl.report.wording import gloss, stated

MAX_NAMES, MAX_FITS = 40, 6
"""How many nodes and regressions a paragraph spells out. Set by judgement."""

_ESTIMATORS = {
    ONE_STEP: "the one-step (doubly robust) estimator, which corrects the fitted regression by its weighted "
    "residuals (Chernozhukov et al. 2018)",
    LOCAL: "a local one-step estimator, which corrects the fitted curve by a kernel regression of weighted held-out "
    "residuals (Kennedy et al. 2017)",
    SAMPLE: "the sample's own statistics, where nothing needs adjusting",
    PLUG_IN: "the plug-in value of the fitted model",
}
_LEARNERS = {
    "linear": "a generalised linear model",
    "table": "cell means",
    "splines": "adaptive regression splines (MARS)",
    "oblique": "adaptive regression splines on weighted sums of the covariates",
    "boundary": "adaptive regression splines on logistic transitions",
    "index": "projection pursuit",
    "anova": "a functional ANOVA model",
    "varying": "a varying-coefficient model",
    "network": "a neural network",
    "trees": "a rule ensemble",
    "kernel": "a Gaussian process",
    "heads": "a neural network with a head for each arm",
    "shared": "a neural network that all the nodes share",
    "arms": "adjustments for each arm",
    "levels": "random effects of repeated values",
    "periods": "periodic terms",
    "curves": "Gaussian radial basis functions",
}
"""In a paper's words: each built-in learner, and then each addition that may follow a + in a fit's name."""
_AT_THRESHOLD = (
    "We used local linear regression on each side of the threshold, with a triangular kernel at the bandwidth of "
    "least mean squared error"
)


@dataclass(frozen=True)
class Methods:
    """Writes the methods paragraph of one answer. Each of its parts yields sentences."""

    query: Query
    estimand: Estimand
    answer: AnswerData
    store: FactorStore
    refitted: Collection[str]
    """The nodes whose fits were made again with more capacity."""

    def paragraph(self) -> str:
        if self.answer.estimator is None:
            sentences = [f"We computed {self._quantity} from the model as it is written, by {self.answer.method}"]
        else:
            sentences = [*self._data(), *self._identification(), *self._estimation(), *self._inference()]
        if self.answer.assumptions:
            sentences.append(
                f"Beyond the graph, the answer assumes: {'; '.join(map(_spelt_out, stated(self.answer.assumptions)))}"
            )
        prefix = f"{self.query.name}: "
        if flagged := [warning.message.removeprefix(prefix) for warning in self.answer.diagnostics]:
            sentences.append(f"The software's checks warned that {'; and that '.join(flagged)}")
        seed = self.store.study.graph.options.updated(self.query.settings).seed
        sentences.append(f"The analysis used dcgl {version('dcgl')}, with seed {seed}")
        return " ".join(f"{sentence}." for sentence in sentences)

    @property
    def _quantity(self) -> str:
        return " ".join(map(show, (self.query.term, *self.query.sweeps)))

    @cached_property
    def _estimators(self) -> list[str]:
        return (self.answer.estimator or "").split(", ")

    @property
    def _is_debiased(self) -> bool:
        return not {ONE_STEP, LOCAL}.isdisjoint(self._estimators)

    @property
    def _is_at_threshold(self) -> bool:
        return any(isinstance(term, Limit) for term in self.estimand.designs)

    def _data(self) -> Iterator[str]:
        study = self.store.study
        table, data = study.table, study.graph.data
        assert table is not None
        verb = "drew" if self.query.is_sample else "bounded" if self.answer.verdict == "bounded" else "estimated"
        sentence = f"We {verb} {self._quantity} from {'a model of ' if self.query.is_sample else ''}{table.size:,} rows"
        if data and data.weight:
            sentence += f", given as {len(table.counts):,} lines with counts"
        if data and data.where:
            sentence += f", after leaving out {table.excluded:,} lines that fail the condition {show(data.where)}"
        yield sentence
        if data and data.survey:
            yield f"The rows carry the sampling weights {show(data.survey)}"
        read = study.graph.ancestors(study.graph.nodes.keys() & t.names_in(self.query.term, ()))
        if missing := [f"{show_name(name)} ({count:,})" for name, count in study.missing_cells.items() if name in read]:
            yield f"Values were missing for {listed(missing, MAX_NAMES)}"
            if self._is_at_threshold:
                yield "A missing covariate got its mean and an indicator, and complete rows were weighted for the rest"
                return
            if imputed := self.store.dataset.imputed.keys() & read:
                yield f"We used fractional imputation (Kim 2011) for {_names(study.graph.ordered(imputed))}"
        if weighted := self.store.dataset.weighted:
            yield f"The rows that have {_names(weighted)} were weighted to stand for all, by calibrated propensities"

    def _identification(self) -> Iterator[str]:
        reason = self.answer.reason
        if self.answer.verdict == "bounded":
            yield f"The causal graph does not identify it: {reason}"
        elif reason.startswith("adjust for ") and ";" not in reason:
            yield f"Given the causal graph, it is identified by adjusting for {reason.removeprefix('adjust for ')}"
        else:
            more = " and on the assumptions below" if self.estimand.judgement.assumptions else ""
            yield f"Identification rests on the causal graph{more}: {reason}"
        for group, members in self.store.study.graph.groups.items():
            if f"{show_name(group)} ({len(members):,} nodes)" in reason:
                yield f"The group {show_name(group)} holds {_names(self.store.study.graph.ordered(members))}"

    def _estimation(self) -> Iterator[str]:
        graph = self.store.study.graph
        for name in graph.policies_in(self.query.term):
            steps = policy_steps(name, graph, bool(validated_policies(self.query.term, graph)))
            yield f"The policy {show_name(name)} was learned in these steps: {'; '.join(steps)}"
        if self._is_at_threshold:
            yield _AT_THRESHOLD
        elif self.estimand.designs:
            steps = list(dict.fromkeys(step for term in self.estimand.designs for step in term.steps()))
            yield f"The method is {self.answer.method}, in these steps: {'; '.join(steps)}"
        if self.answer.design and self.answer.design.facts:
            yield f"Details of the {design_line(self.answer.design)}"
        for slope in self._slopes:
            yield (
                f"The slope of {slope.effect} on {slope.cause} was estimated by two-stage least squares, with a "
                f"first-stage F statistic of {self.store.slope(slope).first_stage_f:.1f}"
            )
        used = [_ESTIMATORS[name] for name in self._estimators if name in _ESTIMATORS]
        if used and (self._cases or not (self.estimand.designs or self._slopes)) and not self.query.is_sample:
            routine = (
                f". The model's values were computed by {self.answer.method}" if PLUG_IN in self._estimators else ""
            )
            yield f"We used {'; and '.join(used)}{routine}"
        yield from self._learners()
        if self._weights:
            yield (
                f"Rows were weighted by {', and by '.join(self._weights)}. Any extreme weights were truncated "
                "(Gruber et al. 2022), and all were scaled to add up to 1 in each arm"
            )

    def _learners(self) -> Iterator[str]:
        store, described, earlier = self.store, [], set[str]()
        for key in self._fits[:MAX_FITS]:
            is_repeated = len(key.predictors) > 2 and {key.target, *key.predictors} == earlier
            given = "the same covariates" if is_repeated else _names(key.predictors)
            learner, *additions = (_LEARNERS.get(part, part) for part in store.get(key).conditioner.split(" + "))
            additions += ["added capacity"] if key.high_capacity else []
            hazard = "the hazard of " if store.study.graph.nodes[key.target].censored else ""
            text = f"{hazard}{show_name(key.target)} given {given} by {learner}"
            text += f" with {' and '.join(additions)}" if additions else ""
            is_crossed = self._is_debiased and self._cases and store.get(key).conditioner != "table"
            described.append(f"{text}, cross-fitted over {store.options.folds} folds" if is_crossed else text)
            earlier = set(key.predictors)
        if more := len(self._fits[MAX_FITS:]):
            described.append(f"{more} more conditional distributions")
        if described:
            yield f"We fitted {'; and '.join(described)}"
        nodes = [store.study.graph.nodes[key.target] for key in self._fits if store.get(key).conditioner != "table"]
        if any(store.options.updated(node.settings).is_automatic for node in nodes):
            yield "Learners were chosen or stacked by held-out deviance, and a stack is named for its largest part"

    def _inference(self) -> Iterator[str]:
        results, table = self.answer.results, self.store.study.table
        assert table is not None
        if not any(results.column("interval")):
            return
        data, units = self.store.study.graph.data, "rows"
        if data and table.clusters is not None:
            column = data.cluster or data.panel
            count = self.store.raw_dataset.units
            units = f"{count:,} clusters of {show(column)}" if column else f"{count:,} blocks of consecutive periods"
        level = f"{self.answer.level * 100:g}%"
        how = f"comes from a one-step Bayesian bootstrap of the {units}"
        if self._is_at_threshold:
            how = f"is the robust bias-corrected one (Calonico, Cattaneo and Titiunik 2014), over the {units}"
            is_ratio = any(isinstance(part, t.Op) and part.name == "div" for part in t.walk(self.query.term))
            how += ", by Fieller's method where one jump is divided by another" if is_ratio else ""
        elif self._slopes:
            how += ", and is widened to hold the Anderson-Rubin confidence set"
        elif any(assumption.startswith("like noise") for assumption in self.answer.assumptions):
            how += ", with the noise of the few treated units drawn from placebos among the untreated"
        elif self._is_debiased and validated_policies(self.query.term, self.store.study.graph):
            how += ", and is widened by a jackknife over the folds' rules, since each fold helps to choose the others'"
        yield f"The {level} interval {how}"
        if any(p_value is not None for p_value in results.column("p_value")):
            yield "The p-value is two-sided, and is derived from the interval"

    @cached_property
    def _slopes(self) -> list[Slope]:
        parts = (part for term in self.estimand.terms for part in t.walk(term))
        return list(dict.fromkeys(part for part in parts if isinstance(part, Slope)))

    @cached_property
    def _cases(self) -> list[tuple[t.Measure, RowNodes]]:
        terms = [self.estimand.term] if self.estimand.term else self.estimand.terms
        return list(measures(terms, rows_in(self.query, self.store.declared, Log())))

    @cached_property
    def _fits(self) -> list[FactorKey]:
        """The keys under which the answer's regressions are kept."""
        store, keys = self.store, list[FactorKey]()
        for term in (term for term in self.estimand.designs if isinstance(term, GFormula)):
            keys += [key for name, key in store.own_keys.items() if name in term.needed]
        for measure, rows in self._cases:
            summands = store.planner_for(()).influences(measure, rows, store.options)
            if summands and self._estimators != [PLUG_IN]:
                means = nuisances_for(measure, summands, store, False).means
                for stage in (stage for summand in summands for stage in summand.stages[1:]):
                    read = (*stage.factors, *stage.propensities, *stage.ratios)
                    keys += [
                        replace(key, mean_only=key in means, high_capacity=key.target in self.refitted) for key in read
                    ]
            else:
                plans = Runner.of(store).strategy(measure, rows).plans
                keys += [replace(key, mean_only=key not in plan.shaped) for plan in plans for key in plan.factors]
        return list({(key.target, key.predictors): key for key in keys if key.predictors}.values())

    @cached_property
    def _weights(self) -> list[str]:
        """What the rows of a one-step estimator are weighted by."""
        if not self._is_debiased:
            return []
        store, weights = self.store, []
        missing = store.study.missing_cells.keys() - {*store.dataset.imputed, *store.dataset.weighted}
        for measure, rows in self._cases:
            summands = store.planner_for(()).influences(measure, rows, store.options)
            given = {name for event in measure.evidence for name in t.names_in(event, ())}
            for stage in (stage for summand in summands for stage in summand.stages):
                weights += [self._treatment_weight(treatment.node, stage, given) for treatment in stage.treatments]
                weights += [
                    f"the ratio of the likelihood of their {show_name(key.target)} under the query to that in the data"
                    for key in stage.ratios
                ]
                events = [f"{show_name(name)} being recorded" for name in stage.nodes if name in missing]
                events += [f"{show_name(key.target)} not yet being censored" for key in stage.followed]
                weights += [f"the inverse probability of {event}" for event in events]
        return list(dict.fromkeys(weights))

    def _treatment_weight(self, node: str, stage: Stage, given: Collection[str]) -> str:
        name = show_name(node)
        chance = "probability" if self.store.study.domains[node].levels else "density"
        if node in given:
            return f"the probability of the {name} of the population asked about, over the {chance} of their own"
        if stage.binned and stage.binned.target == node:
            return f"the ratio of the {chance} of their {name} after the change to that before it"
        return f"the inverse {chance} of their value of {name}"


def _spelt_out(assumption: str) -> str:
    """One that is written in the model's own language gets its meaning."""
    meaning = (
        gloss(assumption).partition(". ")[0].rstrip(".") if assumption.endswith(")") and ":" not in assumption else ""
    )
    return f"{assumption}, that is, {meaning[0].lower()}{meaning[1:]}" if meaning else assumption


def _names(names: Iterable[str]) -> str:
    return listed(as_ranges(names), MAX_NAMES)
