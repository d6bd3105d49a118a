"""The mean of an expression over some treated rows, with its replicates.

Its influence values have two parts: how the treated clusters differ from one another, and the noise of the rows that
they are compared with. Fewer than three clusters cannot show the first, so their noise is drawn as the untreated have
it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial

import numpy as np
from torch import Tensor

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.adoption import Adoption
from dcgl.data.roles import panel_nodes, time_nodes
from dcgl.data.study import Study
from dcgl.diagnostics import error
from dcgl.engine.debiasing.debiased import Debiased
from dcgl.engine.debiasing.small_samples import FEW_CLUSTERS
from dcgl.engine.designs.local_linear import local_linear_weights
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.panel.covariates import Covariates
from dcgl.estimation.panel.rows import Imputation, Imputer, PanelRows
from dcgl.estimation.panel.synthetic import LEAST_DONORS, SyntheticFit
from dcgl.estimation.panel.two_way import TwoWayFit, with_autocorrelation
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, evaluate, evaluate_on
from dcgl.model.domains import Domain
from dcgl.model.printer import show
from dcgl.nn.seeds import generator, normal
from dcgl.planner.designs.treated_means import ImputedMean, ParallelTrends, TreatedMean, is_since
from dcgl.planner.estimand import rewritten
from dcgl.planner.term_builder import equation
from dcgl.stats.student import MAX_LEVERAGE, t_widening

NO_ROWS = ("unmatched", "")
LEAST_COMPARED = 10
"""A judgement: with fewer untreated clusters, a subgroup takes its trend from the fit to all of them."""
LEAST_SHARE = 0.02
"""Among few clusters, one with less of the weight than this is given no noise of its own."""

WeightedRows = tuple[Indices, Floats, dict[tuple[str, str], float]]


@dataclass(frozen=True, eq=False)
class TreatedRows:
    design: TreatedMean
    study: Study
    dataset: Dataset
    panel: PanelRows
    imputer: Callable[[int], Imputer] | None
    """The fit for treatments that are taken to begin so many periods early. None if nothing is imputed."""
    levels: tuple[float, float] = (0.0, 1.0)
    """The values of the outcome for which `panel.outcome` is 0 and 1."""
    chance_recorded: Floats | None = None
    """[rows]: the chance of having the outcome and its parents, given the covariates."""
    group_labels: tuple[str, ...] = ()
    """The covariates that only name a cohort or a part of one. The units' effects stand for them."""
    _columns: dict[t.Term, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, design: TreatedMean, store: FactorStore) -> "TreatedRows":
        study, dataset = store.study, store.raw_dataset
        table = study.table
        assert table is not None
        adoption = Adoption.of(table, study.graph, design.treated, design.span)
        weight = table.weights[adoption.order]
        # Without clusters, equal rows share their bootstrap weights.
        cluster = dataset.distinct_of_row.cpu().numpy()[adoption.order]
        if dataset.cluster is not None:
            of_distinct = np.zeros(cluster.max() + 1, dtype=np.intp)
            of_distinct[dataset.distinct_of_record.cpu().numpy()] = dataset.cluster.cpu().numpy()
            cluster = of_distinct[cluster]
        panel = PanelRows(adoption, np.zeros(len(weight)), weight / weight.mean(), cluster)
        rows = cls(design, study, dataset, panel, None)
        if not isinstance(design, ImputedMean):
            return rows

        domain, outcome = study.domains[design.outcome], rows.column(design.outcome)
        low, high = map(encode, domain.levels) if len(domain.levels) == 2 else (0.0, 1.0)
        columns = {name: (rows.column(name), study.domains[name]) for name in design.covariates}
        labels = tuple(name for name, column in columns.items() if rows._is_group_label(name, *column))
        columns = {name: column for name, column in columns.items() if name not in labels}
        is_lacking = np.isnan([outcome, *(values for values, _ in columns.values())]).any(0)
        if design.outcome in table.set_in:
            is_lacking |= table.set_in[design.outcome][adoption.order]
        panel = replace(panel, outcome=np.where(is_lacking, np.nan, (outcome - low) / (high - low)))
        if not panel.is_known().any():
            raise error("no-untreated-rows", design.span, f"no untreated row has {design.outcome} and its parents")
        fit: Callable[[int], Imputer] = partial(SyntheticFit, panel)
        if isinstance(design, ParallelTrends):
            options = store.options.updated(study.graph.nodes[design.outcome].settings)
            covariates = Covariates(panel, columns, options, store.progress)
            fit = with_autocorrelation(panel, covariates.adjustment())
            rows = replace(rows, chance_recorded=covariates.chance_recorded())
        # A fit is several times the size of the table, so beside the main one only the last is kept.
        main, early = fit(0), lru_cache(1)(fit)
        if isinstance(main, SyntheticFit) and not main.is_covered.any():
            needs = f"2 periods before a treatment, and {LEAST_DONORS} untreated units that lack few periods"
            hint = "with fewer, assume parallel; if each unit has times of its own, round them to periods"
            raise error("no-untreated-rows", design.span, f"{design.assumption} needs {needs}", hint)
        rows = replace(rows, panel=panel, levels=(low, high), group_labels=labels)
        return replace(rows, imputer=lambda lead: early(lead) if lead else main)

    def _is_group_label(self, name: str, values: Floats, domain: Domain) -> bool:
        """Whether each level of a covariate lies within one cohort, so that its own trend would hide the effect."""
        is_label = domain.nominal or len(domain.levels) == 2 or name in self.dataset.cluster_nodes
        return is_label and self.panel.adoption.is_decided_by(values)

    def column(self, name: str) -> Floats:
        """A node's values, in the panel's order. A covariate that no unit shows to change holds in all its rows."""
        assert self.study.table is not None
        if name not in self.study.table.values:
            raise error("unknown-column", self.design.span, f"{self.study.table.name} has no column for {name}")
        values = self.study.table.values[name][self.panel.adoption.order]
        is_covariate = isinstance(self.design, ImputedMean) and name in self.design.covariates
        return self.panel.adoption.filled(values) if is_covariate and self.study.table.panel is not None else values

    def mean(self, term: TreatedMean) -> Debiased:
        """A term that has no sweep variables, as at one point. It is NaN if no row can answer it."""
        return self._for_subgroup(term)._mean(term)

    def _for_subgroup(self, term: TreatedMean) -> "TreatedRows":
        """Evidence on the covariates picks a subgroup of the untreated rows too, if it has enough of them."""
        covariates = set(term.covariates) if isinstance(term, ParallelTrends) else set()
        events = [event for event in term.evidence if set() < set(t.names_in(event)) <= covariates]
        if not (events and self.imputer):
            return self
        subgroup = np.all([self._evaluated(event, slice(None), np.nan) == 1 for event in events], 0)
        start = self.panel.adoption.start
        is_compared = subgroup & self.panel.is_known() & (start == start.max())[self.panel.adoption.unit]
        main = self.imputer(0)
        if len(np.unique(self.panel.cluster[is_compared])) < LEAST_COMPARED or not isinstance(main, TwoWayFit):
            return self
        fit = partial(TwoWayFit, self.panel, main.adjustment.within(subgroup), main.correlation)
        return replace(self, imputer=lru_cache(1)(fit))

    def _mean(self, term: TreatedMean) -> Debiased:
        panel = self.panel
        rows, weight, checks = self._smoothed_rows_of(term) or self._rows_of(term)
        if not len(rows):
            return self._as_estimate(np.nan, self._bootstrap(np.zeros(panel.clusters)), checks | {NO_ROWS: 1.0})
        shares = weight / weight.sum()
        cluster_shares = panel.totals(shares, rows)
        are_few = self._effective_clusters(cluster_shares) < FEW_CLUSTERS

        # The target is linear in the untreated outcome, so two values of that give its intercept and its slope.
        intercepts, at_one = (self._evaluated(term.target, rows, level) for level in self.levels)
        slopes, values, leads = at_one - intercepts, intercepts.copy(), self._leads(rows)
        imputations: list[tuple[Flags, Imputation]] = []
        if self.imputer and slopes.any():
            for lead in np.unique(leads):
                here = leads == lead
                imputation = self.imputer(lead).impute(rows[here], (shares * slopes)[here], are_few)
                values[here] += slopes[here] * imputation.values
                imputations.append((here, imputation))
        value = float(shares @ values)
        influence = panel.totals(shares * (values - value), rows)
        moves = self._bootstrap(influence if are_few else influence * self._small_sample_factors(cluster_shares))
        if not imputations:
            return self._as_estimate(value, moves, checks | {("clusters", ""): float(are_few and not self.imputer)})

        variances = np.sum([imputation.variances for _, imputation in imputations], 0)
        variances /= variances.sum() or 1.0
        compared = self._effective_clusters(variances)
        influence = np.sum([imputation.influence for _, imputation in imputations], 0)
        moves += self._bootstrap(influence * self._small_sample_factors(variances))
        bias = sum(imputation.bias for _, imputation in imputations)
        moves += bias * normal(moves.shape, generator(self.dataset.seed, "ridge"), moves)
        if are_few:
            moves += self._placebo_noise(rows, cluster_shares, imputations) * self._t_widening(compared)
        checks["placebo", ""] = float(are_few)
        checks["clusters", ""] = float(compared < FEW_CLUSTERS or (are_few and not panel.is_nested))
        checks["unlike", ""] = sum(float(shares[here] @ imputation.is_extrapolated) for here, imputation in imputations)
        checks["impossible-mean", ""] = float(self._is_impossible(shares, imputations))
        checks |= {("group-label", name): 1.0 for name in self.group_labels}
        return self._as_estimate(value, moves, checks)

    def _is_impossible(self, shares: Floats, imputations: list[tuple[Flags, Imputation]]) -> bool:
        """Whether the mean untreated outcome is under 0 although no outcome is, or over 1 although all are shares."""
        mean = sum(shares[here] @ imputation.values for here, imputation in imputations)
        least, greatest = np.nanmin(self.panel.outcome), np.nanmax(self.panel.outcome)
        return bool(least >= 0 and (mean < -1e-6 * greatest or greatest <= 1 < mean - 1e-6))

    def _smoothed_rows_of(self, term: TreatedMean) -> WeightedRows | None:
        """Where the evidence gives continuous nodes exact values, the rows near them, if there are enough."""
        graph, offsets, rest = self.study.graph, [], []
        labels = time_nodes(graph) | panel_nodes(graph)
        for event in term.evidence:
            match equation(event):
                case t.Var(name), value if self.study.domains[name].kind == "continuous" and name not in labels:
                    offsets.append(self.column(name) - evaluate_on({}, value))
                case _:
                    rest.append(event)
        if not offsets:
            return None
        rows, weight, checks = self._rows_of(replace(term, evidence=tuple(rest)))
        kernel = local_linear_weights(np.column_stack(offsets)[rows], weight, self.panel.cluster[rows])
        return None if kernel is None else (rows[kernel != 0], kernel[kernel != 0], checks)

    def _rows_of(self, term: TreatedMean) -> WeightedRows:
        """The rows that a term asks about and that can answer it, their weights, and checks of which are left out."""
        adoption = self.panel.adoption
        is_asked = np.isfinite(adoption.elapsed)
        if self.imputer:
            is_asked &= ~adoption.is_always_treated[adoption.unit]
        for event in term.evidence:
            is_asked &= self._evaluated(event, slice(None), np.nan) == 1
        asked = np.flatnonzero(is_asked)
        is_recorded = ~np.isnan(self.panel.outcome[asked] + self._evaluated(term.target, asked, self.levels[0]))
        rows = asked[is_recorded]
        weight, unobserved = self._standing_for(asked, is_recorded)
        leads, is_covered = self._leads(rows), np.ones(len(rows), dtype=bool)
        for lead in np.unique(leads) if self.imputer else ():
            is_covered[leads == lead] = self._covers(lead, rows[leads == lead])
        checks = self._left_out(term, weight, is_covered | (leads > 0)) | {("unobserved", ""): unobserved}
        return rows[is_covered], weight[is_covered], checks

    def _standing_for(self, asked: Indices, is_recorded: Flags) -> tuple[Floats, float]:
        """Weights that make the recorded rows stand for all those asked about, and the share that none can stand for.

        They are inverse probability weights, post-stratified by cohort and period, since effects differ along both.
        """
        weight = self.panel.weight[asked]
        if is_recorded.all():
            return weight, 0.0
        cell = self.panel.adoption.cells(asked)
        inverse = weight * is_recorded / (1.0 if self.chance_recorded is None else self.chance_recorded[asked])
        wanted, seen = np.bincount(cell, weight), np.bincount(cell, inverse)
        stratified = inverse * (wanted / np.where(seen > 0, seen, np.inf))[cell]
        return stratified[is_recorded], float(wanted[seen == 0].sum() / wanted.sum())

    def _leads(self, rows: Indices) -> Indices:
        """By how many periods each row precedes its unit's treatment, or 0."""
        return (-self.panel.adoption.elapsed[rows]).clip(0).astype(np.intp)

    def _covers(self, lead: int, rows: Indices) -> Flags:
        """Which rows the fit for this lead can impute. It is not made if the lead leaves them nothing earlier."""
        assert self.imputer is not None
        is_known = self.panel.is_known(lead)
        has_earlier = np.bincount(self.panel.adoption.unit[is_known], minlength=len(self.panel.adoption.start)) > 0
        has_earlier = has_earlier[self.panel.adoption.unit[rows]]
        return self.imputer(lead).covers(rows) if has_earlier.any() else has_earlier

    def _evaluated(self, term: t.Term, rows: Indices | slice, untreated: float) -> Floats:
        """A term in these rows, where the untreated outcome has the given value."""
        adoption, (treatment,) = self.panel.adoption, t.names_in(self.design.treated)

        def leaf(part: t.Term) -> Floats:
            if isinstance(part, t.In):
                if not evaluate_on({treatment: evaluate_on({}, part.world[0].value)}, self.design.treated):
                    return np.array(untreated)
                if (adoption.elapsed[rows] < 0).any():
                    message = f"`{show(part)}` is not known before a unit's treatment, and such rows are asked about"
                    raise error("untreated-rows", part.span, message, f"add the evidence {show(self.design.treated)}")
                return leaf(part.body)
            if part not in self._columns:
                self._columns[part] = self._leaf_column(part)
            return self._columns[part][rows]

        marked = rewritten(term, lambda part: t.Vector((part,), span=part.span) if is_since(part) else None)
        return np.broadcast_to(evaluate(np, marked, leaf), adoption.unit[rows].shape)

    def _leaf_column(self, leaf: t.Term) -> Floats:
        """A node, or `since` wrapped in a list."""
        if isinstance(leaf, t.Var):
            return self.column(leaf.name)
        assert isinstance(leaf, t.Vector) and self.study.table is not None
        (event,) = t.children(leaf.items[0])
        if t.names_in(event) == t.names_in(self.design.treated):
            return self.panel.adoption.since
        other = Adoption.of(self.study.table, self.study.graph, event, leaf.span)
        return other.since[other.order.argsort()][self.panel.adoption.order]

    def _left_out(self, term: TreatedMean, weight: Floats, is_kept: Flags) -> dict[tuple[str, str], float]:
        adoption = self.panel.adoption
        reads_since = any(is_since(part) for event in (term.target, *term.evidence) for part in t.walk(event))
        always, undated = int(adoption.is_always_treated.sum()), int(adoption.is_undated.sum())
        unknown, after_gap = int(adoption.is_unknown.sum()), int(adoption.is_after_gap.sum())
        return {
            ("unknown", _units_are(unknown)): float(unknown > 0),
            ("after-gap", _units_are(after_gap)): float(after_gap > 0 and reads_since),
            ("throughout", _units_are(always)): float(always > 0 and (reads_since or self.imputer is not None)),
            ("undated", _units_are(undated)): float(undated > 0 and reads_since),
            ("uncompared", ""): float(weight @ ~is_kept / (weight.sum() or 1.0)),
        }

    def _placebo_noise(self, rows: Indices, shares: Floats, imputations: list[tuple[Flags, Imputation]]) -> Tensor:
        """[replicates]. A cluster has the same draws in every measure, so that their errors go together."""
        noise = self._bootstrap(0 * shares)
        for cluster in np.flatnonzero(shares >= LEAST_SHARE).tolist():
            for here, imputation in imputations:
                if (in_cluster := self.panel.cluster[rows[here]] == cluster).any():
                    errors = noise.new_tensor(imputation.errors(in_cluster))
                    rng = generator(self.dataset.seed, "placebo", cluster)
                    noise += errors @ normal((len(errors), len(noise)), rng, noise)
        return noise

    @cached_property
    def _rows_per_cluster(self) -> Floats:
        """[clusters]: how many independent rows each stands for."""
        dataset = self.dataset
        if dataset.cluster is not None:
            return np.ones(self.panel.clusters)
        return dataset.distinct_of_record.bincount(dataset.count).cpu().numpy()

    def _effective_clusters(self, shares: Floats) -> float:
        """Kish's effective number of independent clusters, from their shares."""
        return 1 / max(float(shares**2 @ (1 / self._rows_per_cluster)), 1e-300)

    def _t_widening(self, effective: float) -> float:
        """The ratio of the critical value for so many clusters to the one that the interval will use."""
        freedom = self.dataset.units - 1
        return float(t_widening(np.clip(effective - 1, 1, freedom), freedom))

    def _small_sample_factors(self, shares: Floats) -> Floats:
        """[clusters]: HC2's factor for each, and Student's for their effective number (Bell and McCaffrey 2002)."""
        leverage = (shares / self._rows_per_cluster).clip(0, MAX_LEVERAGE)
        return self._t_widening(self._effective_clusters(shares)) / np.sqrt(1 - leverage)

    @cached_property
    def _multipliers(self) -> Tensor:
        """[replicates, clusters]"""
        dataset = self.dataset
        if dataset.cluster is not None:
            return dataset.independent_multipliers
        totals = dataset.totals(dataset.distinct_of_record, dataset.members)
        return totals[dataset.members.folds :] / totals[0] - 1

    def _bootstrap(self, influence: Floats) -> Tensor:
        """[replicates]: the multiplier bootstrap of the clusters' influence values, scaled to suit single precision."""
        scale = np.abs(influence).max() or 1.0
        return (self._multipliers @ self._multipliers.new_tensor(influence / scale)).double() * scale

    def _as_estimate(self, value: float, moves: Tensor, checks: dict[tuple[str, str], float]) -> Debiased:
        failed = {key: moves.new_tensor([share]) for key, share in checks.items() if share}
        return Debiased(moves.new_tensor([value]), moves[:, None], failed, moves.new_tensor([np.nan]))


def _units_are(count: int) -> str:
    return "1 unit is" if count == 1 else f"{count:,} units are"
